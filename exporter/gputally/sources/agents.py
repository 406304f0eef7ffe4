"""Agents' snapshots: a whole cluster's through the API server's pod proxy, or one URL's."""

import asyncio
import base64
import contextlib
import ssl
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote, urlsplit

import aiohttp
import msgspec

from gputally import __version__
from gputally.clients.credentials import Endpoint
from gputally.clients.replies import read_up_to
from gputally.files import InputError
from gputally.model import Record
from gputally.model.snapshot import Snapshot, SnapshotReply
from gputally.model.text import as_text

SELECTOR = "app.kubernetes.io/name=gputally,app.kubernetes.io/component=agent"
USUAL_NAMESPACE = "gputally"
TIMEOUT_SECONDS = 10.0
MAX_REPLY_BYTES = 32 * 2**20
_ROUTE = "/api/v1/snapshot"
_AT_ONCE = 64
_PODS_PER_PAGE = 250
_CREDENTIALS = {401: "a password", 403: "a client certificate"}


class AgentsError(InputError):
    """Nothing could be read. One node's failure is a NodeReading instead."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class NodeReading(Record, frozen=True):
    """A node's snapshot, or the likely cause of its absence. All its text is untrusted."""

    node: str
    snapshot: Snapshot | None = None
    problem: str = ""


class ListedPod(NamedTuple):
    namespace: str
    name: str
    uid: str
    node: str
    host_pid: bool
    metrics_port: int | None
    probed_with_tls: bool
    trouble: str  # why it is not running, or ""


class _Answer(NamedTuple):
    status: int
    body: bytes

    def api_message(self) -> str | None:
        """Set if the API server itself wrote the answer, and did not pass on a pod's."""
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            status = msgspec.json.decode(self.body, type=dict[str, Any])
            if status.get("kind") == "Status":
                return as_text(str(status.get("message", "")))
        return None


class _Reader:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            headers={"User-Agent": f"gputally/{__version__}"},
            timeout=aiohttp.ClientTimeout(total=self._timeout),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def _get(self, to: Endpoint, path: str, query: Mapping[str, str] = {}) -> _Answer:
        async with self._session.get(
            to.url + path,
            params=query,
            headers=to.headers,
            ssl=to.tls,
            server_hostname=to.server_name,
            allow_redirects=False,
        ) as response:
            if (body := await read_up_to(response, MAX_REPLY_BYTES)) is None:
                raise AgentsError("the answer passes the limit of 32 MiB; is that an agent?")
            return _Answer(response.status, body)


class OneAgent(_Reader):
    """The agent at a URL, which may hold a user and a password."""

    def __init__(
        self, url: str, tls: ssl.SSLContext | None = None, timeout: float = TIMEOUT_SECONDS
    ) -> None:
        super().__init__(timeout)
        parts, headers = urlsplit(url), {}
        if parts.username is not None:
            login = unquote(f"{parts.username}:{parts.password or ''}")
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        path = parts.path.rstrip("/").removesuffix("/metrics").removesuffix(_ROUTE)
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        self._endpoint = Endpoint(self.url, tls or ssl.create_default_context(), headers)

    async def read(self, nodes: Collection[str] | None = None) -> list[NodeReading]:
        try:
            snapshots = _snapshots(await self._ask())
        except AgentsError as error:
            raise AgentsError(f"{self.url}: {error}") from error
        return [
            NodeReading(each.node, each) for each in snapshots if not nodes or each.node in nodes
        ]

    async def _ask(self) -> _Answer:
        try:
            answer = await self._get(self._endpoint, _ROUTE)
        except aiohttp.ClientConnectorCertificateError as error:
            raise AgentsError(
                "its certificate is not trusted; pass its CA with --agent-ca"
            ) from error
        except aiohttp.ClientSSLError as error:
            raise AgentsError("no TLS there; try http://") from error
        except (aiohttp.ClientConnectorError, TimeoutError) as error:
            raise AgentsError("no answer; check the address, and that the agent runs") from error
        except aiohttp.ClientError as error:
            secure = self.url.startswith("https:")
            fix = "a client certificate; pass --agent-cert" if secure else "TLS; try https://"
            raise AgentsError(f"it hung up, so it may want {fix}") from error
        if answer.status == 401:
            raise AgentsError("it wants another password; write the URL as http://USER:PASS@HOST")
        if answer.status == 403:
            raise AgentsError("it wants a client certificate that it allows; pass --agent-cert")
        return answer


class ClusterAgents(_Reader):
    """Every agent of a cluster. `namespace` is the agents' own; by default any."""

    def __init__(
        self,
        credentials: Callable[[], Endpoint],
        namespace: str | None = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        super().__init__(timeout)
        self._credentials = credentials
        self._endpoint = credentials()
        self._namespace = namespace
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def read(self, nodes: Collection[str] | None = None) -> list[NodeReading]:
        """One reading for each node that has an agent, or for each of `nodes`; sorted by name."""
        if not (agents := await self.by_node()):
            where = f"namespace {self._namespace}" if self._namespace else "the cluster"
            raise AgentsError(f"no agent in {where}; install the chart, or pass --agent URL")
        return await asyncio.gather(
            *(self._read_node(node, agents.get(node)) for node in sorted(nodes or agents))
        )

    async def pods(self, namespace: str | None, selector: str) -> list[ListedPod]:
        """The pods that match a label selector, in one namespace or in all."""
        path = f"/api/v1/namespaces/{quote(namespace, '')}/pods" if namespace else "/api/v1/pods"
        query = {"labelSelector": selector, "limit": str(_PODS_PER_PAGE)}
        found: list[ListedPod] = []
        while True:
            page = await self._ask_api(path, query)
            found += map(_listed, page.get("items") or ())
            if not (rest := page.get("metadata", {}).get("continue")):
                return found
            query["continue"] = rest

    async def _ask_api(self, path: str, query: Mapping[str, str]) -> dict[str, Any]:
        try:
            answer = await self._get(self._endpoint, path, query)
            if answer.status == 401:  # a token can expire during a long watch
                self._endpoint = await asyncio.to_thread(self._credentials)
                answer = await self._get(self._endpoint, path, query)
            if answer.status == 200:
                return msgspec.json.decode(answer.body, type=dict[str, Any])
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            fault = "no TLS with" if isinstance(error, aiohttp.ClientSSLError) else "no answer from"
            raise AgentsError(
                f"{fault} the API server at {self._endpoint.url}; check it with kubectl version"
            ) from error
        fix = {
            400: "check the selector",
            401: "sign in to the cluster again",
            403: "ask for the ClusterRole gputally-viewer",
        }.get(answer.status, "check its health")
        said = answer.api_message() or answer.status
        raise AgentsError(f"the API server says: {said}; {fix}", answer.status)

    async def by_node(self) -> dict[str, ListedPod]:
        try:
            pods = await self.pods(self._namespace, SELECTOR)
        except AgentsError as error:
            if error.status != 403 or self._namespace:
                raise
            try:  # the role may be bound in the agents' namespace alone
                pods = await self.pods(USUAL_NAMESPACE, SELECTOR)
            except AgentsError:
                raise AgentsError(f"{error}, or pass --agent-namespace", 403) from error
        pods = [each for each in pods if each.node]
        # Any tenant can copy the labels, but hostPID, which the agent needs, takes privilege.
        pods = [each for each in pods if each.host_pid] or pods
        # During a rollout a node has two, and the last one wins.
        return {each.node: each for each in sorted(pods, key=lambda each: not each.trouble)}

    async def _read_node(self, node: str, pod: ListedPod | None) -> NodeReading:
        if pod is None:
            return NodeReading(node, problem="no agent runs there; check the DaemonSet's selectors")
        try:
            async with self._turns:
                snapshots = _snapshots(await self._ask_pod(pod))
        except AgentsError as error:
            return NodeReading(node, problem=str(error))
        if own := [each for each in snapshots if each.node == node]:
            return NodeReading(node, own[0])
        return NodeReading(node, problem="its agent speaks of another node; check its --node-name")

    async def _ask_pod(self, pod: ListedPod) -> _Answer:
        name = f"{pod.namespace}/{pod.name}"
        if pod.trouble:
            raise AgentsError(f"agent {name} is not running ({pod.trouble}); describe that pod")
        if pod.metrics_port is None:
            raise AgentsError(f"agent {name} has no port named metrics; give its port that name")
        said = []
        # Nothing on a pod says for certain whether it serves TLS, so both are tried.
        for scheme in ("https", "http") if pod.probed_with_tls else ("http", "https"):
            answer = await self._proxy(pod, scheme)
            message = answer.api_message()
            if message is None and (wanted := _CREDENTIALS.get(answer.status)):
                raise AgentsError(
                    f"agent {name} wants {wanted}, which the pod proxy cannot carry; use --agent"
                )
            if answer.status == 403:
                raise AgentsError(
                    f"you may not get pods/proxy in {pod.namespace}; "
                    "ask for the ClusterRole gputally-viewer"
                )
            if answer.status not in (400, 502, 503):
                return answer
            said.append(message or "")
        raise AgentsError(f"agent {name} {_why_shut_out(' '.join(said))}")

    async def _proxy(self, pod: ListedPod, scheme: str) -> _Answer:
        target = f"{scheme}:{pod.name}:{pod.metrics_port}"
        try:
            return await self._get(
                self._endpoint, f"/api/v1/namespaces/{pod.namespace}/pods/{target}/proxy{_ROUTE}"
            )
        except TimeoutError as error:
            raise AgentsError(
                f"agent {pod.namespace}/{pod.name} gave no answer in {self._timeout:g} s; "
                "a NetworkPolicy or firewall may shut the API server out, or the node is down"
            ) from error
        except aiohttp.ClientError as error:
            raise AgentsError("the API server hung up; try again") from error


def _why_shut_out(said: str) -> str:
    if "connection refused" in said:
        return "refuses connections; it may be restarting, or a NetworkPolicy rejects the proxy"
    if any(sign in said for sign in ("timeout", "no route", "unreachable")):
        return "cannot be reached from the API server; check NetworkPolicies and firewalls"
    if any(sign in said for sign in ("tls:", "EOF", "reset", "broken pipe", "closed")):
        return "hangs up; it may want a client certificate, which the pod proxy lacks; use --agent"
    return f"cannot be reached through the pod proxy ({said.strip()}); read its log"


def _snapshots(answer: _Answer) -> tuple[Snapshot, ...]:
    if answer.status != 200:
        said = answer.api_message() or answer.status
        raise AgentsError(f"{_ROUTE} answers {said}; is that a gputally agent?")
    try:
        version = msgspec.json.decode(answer.body, type=_Versioned).version
        if version == SnapshotReply(()).version:
            return msgspec.json.decode(answer.body, type=SnapshotReply).nodes
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise AgentsError("the answer is no snapshot; is that a gputally agent?") from error
    raise AgentsError(f"the snapshot has version {version}; upgrade gputally on this machine")


class _Versioned(Record, frozen=True):
    version: int


def _listed(pod: dict[str, Any]) -> ListedPod:
    metadata, spec, status = pod["metadata"], pod.get("spec", {}), pod.get("status", {})
    port, tls = None, False
    for container in spec.get("containers", ()):
        for each in container.get("ports", ()):
            if each.get("name") == "metrics":
                probe = container.get("readinessProbe", {}).get("httpGet", {})
                port, tls = each["containerPort"], probe.get("scheme") == "HTTPS"
    states = (each.get("state", {}) for each in status.get("containerStatuses", ()))
    waiting = (each["waiting"].get("reason", "Waiting") for each in states if "waiting" in each)
    phase = status.get("phase", "Pending")
    return ListedPod(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        node=spec.get("nodeName", ""),
        host_pid=spec.get("hostPID", False),
        metrics_port=port,
        probed_with_tls=tls,
        trouble=next(waiting, "" if phase == "Running" else phase),
    )
