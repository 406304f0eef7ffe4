"""Checks of a whole installation, through the API server: its pods, and each agent's sample."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any

import aiohttp
import msgspec
from msgspec.structs import replace

from gputally.clients.credentials import Endpoint
from gputally.clients.kubernetes import Api, ApiError
from gputally.doctor.findings import Finding, failure, ok, warning
from gputally.doctor.snapshot import diagnose
from gputally.sharing.resources import Resources
from gputally.sources.agents import SELECTOR, AgentsError, ClusterAgents, ListedPod, NodeReading

_LABEL_IT = "label it nvidia.com/gpu.present=true, and check nodeSelector and tolerations"
_INSIDE = "to check it from inside, run gputally doctor in that pod with kubectl exec"
# By a word in the last warning about a pod or the DaemonSet. The first two name volumes too.
_FIXES = {
    "podsecurity": "label the namespace pod-security.kubernetes.io/enforce=privileged",
    "security context constraint": "install with examples/openshift.yaml",
    '"pod-resources"': "set kubeletRoot to the kubelet's --root-dir",
    '"driver-': "correct driverDirectories",
    "runtimeclass": "correct runtimeClassName",
    "insufficient quota": "clear priorityClassName, or give the namespace a ResourceQuota for it",
    "image": "push the image, and check image.repository and imagePullSecrets",
}

Manifest = dict[str, Any]


async def examine(credentials: Callable[[], Endpoint], namespace: str | None) -> list[Finding]:
    """Raises AgentsError if the API server cannot be asked at all."""
    async with ClusterAgents(credentials, namespace) as agents, aiohttp.ClientSession() as session:
        api = Api(session, credentials)
        pods = await agents.by_node()
        found = [each async for each in _coverage(api, pods, namespace)]
        stuck = {node: pod for node, pod in pods.items() if pod.trouble}
        found += [await _why_stuck(api, pod) for pod in stuck.values()]
        if running := pods.keys() - stuck.keys():
            for reading in await agents.read(running):
                judged = _judge(reading, pods[reading.node])
                found += (replace(each, node=reading.node) for each in judged)
    return found


def _judge(reading: NodeReading, pod: ListedPod) -> Iterable[Finding]:
    if reading.snapshot is None:
        # The pod proxy carries no password or client certificate, and they are no fault.
        if "use --agent" in reading.problem:
            return [warning("agent", reading.problem.replace("use --agent", _INSIDE))]
        return [failure("agent", reading.problem)]
    if reading.snapshot.taken_at is None:
        return [warning("agent", "it has taken no sample yet; run this again in a moment")]
    return [ok("agent", "it answers"), *diagnose(reading.snapshot, sees_processes=pod.host_pid)]


async def _coverage(
    api: Api, pods: Mapping[str, ListedPod], namespace: str | None
) -> AsyncIterator[Finding]:
    try:
        nodes = {e["metadata"]["name"] async for e in _listed(api, "/api/v1/nodes") if _has_gpus(e)}
    except ApiError as error:
        nodes = set()
        yield warning("coverage", f"GPU nodes without an agent were not looked for: {error}")
    missing = sorted(nodes - pods.keys())
    if pods and not missing:
        if nodes:
            yield ok("coverage", "every node that offers GPUs has an agent")
        return
    refusal = await _why_no_pods(api, namespace)
    if missing:
        message = f"it offers GPUs and has no agent; {refusal or _LABEL_IT}"
        for node in missing:
            yield replace(failure("coverage", message), node=node)
    else:
        yield failure("coverage", f"no agent runs; {refusal or f'for each GPU node, {_LABEL_IT}'}")


def _has_gpus(node: Manifest) -> bool:
    names = Resources()
    return any(
        (names.is_gpu(name) or name == names.volcano.count) and count != "0"
        for name, count in node.get("status", {}).get("capacity", {}).items()
    )


async def _why_no_pods(api: Api, namespace: str | None) -> str:
    """What the DaemonSet is refused, or "" if it wants no more pods than it has."""
    where = f"/namespaces/{namespace}" if namespace else ""
    try:
        path, name = f"/apis/apps/v1{where}/daemonsets", SELECTOR.partition(",")[0]
        daemonsets = [each async for each in _listed(api, path, labelSelector=name)]
    except ApiError:
        return "describe the DaemonSet, or install the chart"
    for each in daemonsets:
        status, metadata = each.get("status", {}), each["metadata"]
        short = status.get("currentNumberScheduled", 0) < status.get("desiredNumberScheduled", 0)
        if short or not status.get("observedGeneration"):
            said = await _last_warning(api, metadata["namespace"], metadata["uid"])
            return _with_fix(said, f"describe the DaemonSet {metadata['name']}")
    return "" if daemonsets else "install the chart"


async def _why_stuck(api: Api, pod: ListedPod) -> Finding:
    said = await _last_warning(api, pod.namespace, pod.uid)
    fix = _with_fix(said, "describe that pod and read its log")
    message = f"{pod.namespace}/{pod.name} is not running ({pod.trouble}); {fix}"
    return replace(failure("agent", message), node=pod.node)


def _with_fix(said: str, otherwise: str) -> str:
    fix = next((fix for sign, fix in _FIXES.items() if sign in said.lower()), otherwise)
    return f"the cluster says: {said[:300]}; {fix}" if said else fix


async def _last_warning(api: Api, namespace: str, uid: str) -> str:
    path, about = f"/api/v1/namespaces/{namespace}/events", f"involvedObject.uid={uid},type=Warning"
    try:
        events = [each async for each in _listed(api, path, fieldSelector=about)]
    except ApiError:
        return ""
    last: Manifest = max(events, key=lambda each: each.get("lastTimestamp") or "", default={})
    return str(last.get("message", ""))


async def _listed(api: Api, path: str, **query: str) -> AsyncIterator[Manifest]:
    query["limit"] = "250"
    while True:
        try:
            page = msgspec.json.decode(await api.get(path, query), type=Manifest)
        except msgspec.DecodeError as error:
            raise AgentsError("the answer is not Kubernetes's; check the kubeconfig") from error
        for item in page.get("items") or ():
            yield item
        if not (rest := page.get("metadata", {}).get("continue")):
            return
        query["continue"] = rest
