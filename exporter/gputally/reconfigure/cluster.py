"""Reading the cluster: one node as it is now, and what all nodes share."""

import asyncio
import contextlib
import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from urllib.parse import quote

from gputally.files import InputError
from gputally.model.snapshot import CardUsage
from gputally.reconfigure import ControlError
from gputally.reconfigure.assumed import assume
from gputally.reconfigure.components import (
    PLUGINS,
    TITLES,
    Component,
    Overrides,
    Role,
    find_components,
    serving,
)
from gputally.reconfigure.geometry import Layout
from gputally.reconfigure.kube import Api, ApiError
from gputally.reconfigure.objects import ClusterPolicy, ConfigMap, DaemonSet, Node, Pod, Ref
from gputally.sources.agents import ClusterAgents, NodeReading, OneAgent

POLICIES = "/apis/nvidia.com/v1/clusterpolicies"
_LIVE = "status.phase!=Succeeded,status.phase!=Failed"
_SIGNS_OF_GPUS = ("/gpu.present", "/gpu.product", "/node-nvidia-register", "/node-vgpu-register")
_FEW_NODES = 8  # for more, one list of all pods costs the API server less than one for each


@dataclass(frozen=True)
class NodeView:
    node: Node
    pods: list[Pod]  # those that have not ended
    reading: NodeReading
    known: list[Component]  # in the whole cluster

    @functools.cached_property
    def components(self) -> dict[Role, Component]:
        return serving(self.known, self.node, self.pods)

    @property
    def plugin(self) -> Component:
        plugins = [self.components[role] for role in PLUGINS if role in self.components]
        if not plugins:
            raise ControlError(
                "no device plugin of NVIDIA, HAMi or Volcano serves it; install one, "
                "or check --component-namespace"
            )
        if len(plugins) > 1:
            both = " and ".join(TITLES[each.role] for each in plugins)
            raise ControlError(f"{both} both hand out its cards; take one off the node")
        return plugins[0]

    def pods_of(self, *roles: Role) -> list[Pod]:
        owners = [each for each in self.known if each.role in roles]
        return [pod for pod in self.pods if any(each.owns(pod) for each in owners)]

    @property
    def cards(self) -> tuple[CardUsage, ...]:
        """As the agent sees them now; none if it is away or has let go of the driver."""
        cards = self.reading.snapshot.cards if self.reading.snapshot else ()
        return cards if all(each.up for each in cards) else ()

    @property
    def has_agent(self) -> bool:
        """Also while it has let go of the driver for a MIG change."""
        return bool(self.cards or (self.reading.snapshot and self.reading.snapshot.driver_released))

    @property
    def agent_problem(self) -> str:
        return self.reading.problem or "it cannot read the cards now"

    @property
    def real_layouts(self) -> tuple[Layout, ...] | None:
        return tuple(map(_layout_of, self.cards)) or None


def _layout_of(card: CardUsage) -> Layout:
    if not card.instances and card.sharing != "mig":
        return None
    return tuple(sorted(each.mig_profile for each in card.instances))


@dataclass(frozen=True)
class Cluster:
    api: Api
    agents: Callable[[], ClusterAgents | OneAgent] | None = None
    overrides: Overrides = field(default_factory=Overrides)

    def node(self, name: str) -> Node:
        valid = re.fullmatch(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", name)
        if not valid or not (node := self.api.get(f"/api/v1/nodes/{quote(name)}", Node)):
            raise InputError(f"there is no node {name!r}; list them with gputally sharing status")
        return node

    def nodes(self, selector: str = "") -> list[Node]:
        try:
            return self.api.items("/api/v1/nodes", Node, labelSelector=selector)
        except ApiError as error:
            if error.status != 400:
                raise
            raise InputError(f"{error}; write the selector like key=value") from error

    def pods_on(self, node: str) -> list[Pod]:
        """With "", those that wait for a node."""
        return self.api.items("/api/v1/pods", Pod, fieldSelector=f"spec.nodeName={node},{_LIVE}")

    def components(self) -> list[Component]:
        daemon_sets = self.api.items("/apis/apps/v1/daemonsets", DaemonSet)
        return find_components(daemon_sets, self.overrides.namespaces)

    def config_map(self, ref: Ref) -> ConfigMap | None:
        return self.api.get(ref.path("configmaps"), ConfigMap)

    def readings(self, nodes: Collection[str]) -> dict[str, NodeReading]:
        async def read(agents: ClusterAgents | OneAgent) -> list[NodeReading]:
            async with agents:
                return await agents.read(nodes)

        problem, found = "none speaks of this node" if self.agents else "none was asked", []
        try:
            found = asyncio.run(read(self.agents())) if self.agents and nodes else []
        except InputError as error:
            problem = str(error)
        return {n: NodeReading(n, problem=problem) for n in nodes} | {e.node: e for e in found}

    def log_of(self, pod: Pod, container: str, lines: int) -> list[str]:
        path = f"{pod.ref.path('pods')}/log?container={container}&tailLines={lines}"
        with contextlib.suppress(ApiError):
            return self.api.send("GET", path, once=True).decode(errors="replace").splitlines()
        return []


class Survey:
    """The cluster at one moment: each shared thing is read once, when it is first needed."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.config_map = functools.cache(cluster.config_map)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return self.cluster.nodes()

    @functools.cached_property
    def components(self) -> list[Component]:
        return self.cluster.components()

    @functools.cached_property
    def pending(self) -> list[Pod]:
        return self.cluster.pods_on("")

    @functools.cached_property
    def policy(self) -> ClusterPolicy | None:
        return next(iter(self.cluster.api.items(POLICIES, ClusterPolicy)), None)

    def data(self, ref: Ref | None) -> dict[str, str]:
        config_map = ref and self.config_map(ref)
        return config_map.data if config_map else {}

    def views(self, nodes: list[Node]) -> list[NodeView]:
        names = [each.name for each in nodes]
        readings, pods = self.cluster.readings(names), self._pods(names)
        return [NodeView(e, pods[e.name], readings[e.name], self._known_at(e)) for e in nodes]

    def _known_at(self, node: Node) -> list[Component]:
        if any(each.role in PLUGINS for each in self.components):
            return self.components
        return assume(node, self.policy, self.cluster.overrides)

    def _pods(self, nodes: list[str]) -> dict[str, list[Pod]]:
        if len(nodes) <= _FEW_NODES:
            return {each: self.cluster.pods_on(each) for each in nodes}
        pods: dict[str, list[Pod]] = {each: [] for each in nodes}
        for pod in self.cluster.api.items("/api/v1/pods", Pod, fieldSelector=_LIVE):
            pods.get(pod.spec.node_name, []).append(pod)
        return pods


def has_gpus(node: Node) -> bool:
    """Also while a broken plugin advertises none."""
    keys = [*node.metadata.labels, *node.metadata.annotations]
    return bool(node.capacity) or any(key.endswith(_SIGNS_OF_GPUS) for key in keys)
