"""The API server source: its watches, and the state that they keep."""

import asyncio
from collections.abc import Callable, Iterable, Set
from typing import Any, Generic, TypeVar

import aiohttp

from gputally.clients.credentials import Endpoint
from gputally.clients.kubernetes import Api, ApiError
from gputally.model.cluster import ClaimedDevice, ClaimSharing, Metadata
from gputally.sources.health import Health
from gputally.sources.kubernetes import dra, objects
from gputally.sources.kubernetes.pods import Interest, PodStore
from gputally.sources.kubernetes.watch import Watch

_CLAIM_RETRY_SECONDS = 5

T = TypeVar("T", bound=objects.Object)
V = TypeVar("V")


class _Store(Generic[T, V]):
    """What `keep` makes of each object, by name."""

    def __init__(self, keep: Callable[[T], V], changed: Callable[[], None]) -> None:
        self.items: dict[str, V] = {}
        self._keep = keep
        self._changed = changed

    def replace_all(self, listed: list[T]) -> None:
        self.items = {each.metadata.name: self._keep(each) for each in listed}
        self._changed()

    def update(self, item: T, deleted: bool) -> None:
        name = item.metadata.name
        before = self.items.pop(name, None)
        if not deleted:
            self.items[name] = self._keep(item)
        if self.items.get(name) != before:
            self._changed()


class ApiServer:
    def __init__(
        self,
        node_name: str,
        credentials: Callable[[], Endpoint],
        *,
        interest: Interest,
        namespace_keys: Set[str],
        changed: Callable[[], None],
        node_changed: Callable[[], None],
    ) -> None:
        """Namespaces are watched only for `namespace_keys`, the labels and annotations wanted."""
        self.health = Health("apiserver")
        self.pods = PodStore(interest, changed)
        self.claims: dict[ClaimedDevice, ClaimSharing] = {}
        self._node_name = node_name
        self._credentials = credentials
        self._namespace_keys = namespace_keys
        self._changed = changed
        self._nodes = _Store(_node_facts, node_changed)
        self._namespaces = _Store(self._namespace_facts, changed)
        self._slices = _Store(dra.device_uuids, changed)
        self._wanted_claims: set[ClaimedDevice] = set()
        self._claims_changed = asyncio.Event()
        on_node = f"spec.nodeName={node_name}"
        self._pod_watch = Watch(["/api/v1/pods"], objects.Pod, on_node, self.pods)
        by_name = f"metadata.name={node_name}"
        self._node_watch = Watch(["/api/v1/nodes"], objects.Node, by_name, self._nodes)
        self._watches: list[Watch[Any]] = [
            self._pod_watch,
            self._node_watch,
        ]
        if namespace_keys:
            self._watches.append(
                Watch(["/api/v1/namespaces"], objects.Object, "", self._namespaces)
            )
        self._slice_watch = Watch(
            [f"{group}/resourceslices" for group in dra.GROUPS],
            objects.ResourceSlice,
            f"{on_node},spec.driver={dra.DRIVER}",
            self._slices,
        )

    @property
    def tried(self) -> bool:
        """Each watch has answered or failed, so nothing is missing just for being early."""
        return all(watch.tried for watch in self._watches)

    @property
    def pods_listed(self) -> bool:
        return self.tried and self._pod_watch.listed

    @property
    def node_tried(self) -> bool:
        return self._node_watch.tried

    @property
    def node(self) -> Metadata | None:
        return self._nodes.items.get(self._node_name, (None,))[0]

    @property
    def namespaces(self) -> dict[str, Metadata]:
        return dict(self._namespaces.items)

    @property
    def dra_uuids(self) -> dict[str, str]:
        return {name: uuid for each in self._slices.items.values() for name, uuid in each.items()}

    def want_claims(self, claimed: Iterable[ClaimedDevice]) -> None:
        wanted = {each for each in claimed if each.driver == dra.DRIVER}
        if wanted != self._wanted_claims:
            self._wanted_claims = wanted
            self._claims_changed.set()

    async def run(self) -> None:
        async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
            api = Api(session, self._credentials)
            for watch in self._watches:
                tasks.create_task(watch.run(api, self.health, self._watch_reported))
            await self._claims_changed.wait()  # most nodes have no DRA, and need no rights to it
            tasks.create_task(self._slice_watch.run(api, self.health, self._changed))
            await self._follow_claims(api)

    def _watch_reported(self) -> None:
        if self._node_watch.listed and self.node is None:
            problem = f"there is no node {self._node_name!r}; set --node-name or $NODE_NAME"
            self.health.fail(problem, "node name")
        elif self.node:
            self.health.ok("node name")
        self._changed()

    async def _follow_claims(self, api: Api) -> None:
        while await self._claims_changed.wait():
            self._claims_changed.clear()
            try:
                for claimed in self._wanted_claims - self.claims.keys():
                    self.claims[claimed] = await dra.fetch_sharing(api, claimed)
                self.health.ok("claims")
            except ApiError as error:
                self.health.fail(str(error), "claims")
                await asyncio.sleep(_CLAIM_RETRY_SECONDS)
                self._claims_changed.set()
            self.claims = {
                key: self.claims[key] for key in self._wanted_claims & self.claims.keys()
            }
            self._changed()

    def _namespace_facts(self, namespace: objects.Object) -> Metadata:
        labels, annotations = (
            {key: values[key] for key in self._namespace_keys & values.keys()}
            for values in (namespace.metadata.labels, namespace.metadata.annotations)
        )
        return Metadata(labels, annotations)


def _node_facts(node: objects.Node) -> tuple[Metadata, dict[str, Any]]:
    """Allocatable is kept only so that a change in it counts as a change of the node."""
    # HAMi and Volcano rewrite their handshake annotations twice a minute.
    annotations = node.metadata.annotations.items()
    steady = {key: value for key, value in annotations if "handshake" not in key}
    return Metadata(node.metadata.labels, steady), node.status.allocatable
