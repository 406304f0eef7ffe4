"""What every allocator is given, and where it puts what it finds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from gputally.model.allocation import Allocation, Sharing
from gputally.model.cluster import Cluster, Container, Grant, Pod
from gputally.model.hardware import Card, Device, Instance
from gputally.sharing.resources import Resources


@dataclass(frozen=True)
class Facts:
    cluster: Cluster
    cards: tuple[Card, ...]  # their layouts
    resources: Resources = field(default_factory=Resources)
    # Where each pod's processes run, by UID. It settles only what the cluster leaves open.
    in_use: Mapping[str, frozenset[Device]] = field(default_factory=dict)

    @cached_property
    def live_pods(self) -> list[Pod]:
        return [pod for pod in self.cluster.pods.values() if pod.ended_at is None]

    @cached_property
    def card_by_uuid(self) -> dict[str, Card]:
        return {card.uuid: card for card in self.cards}

    @cached_property
    def _device_by_uuid(self) -> dict[str, Device]:
        devices = {card.uuid: Device(card.uuid) for card in self.cards}
        for card in self.cards:
            for each in card.instances:
                old_form = f"MIG-{card.uuid}/{each.gpu_instance}/{each.compute_instance}"
                devices[each.uuid] = devices[old_form] = Device(card.uuid, each.uuid)
        return devices

    def device(self, uuid: str) -> Device | None:
        return self._device_by_uuid.get(uuid)

    def card_by_minor(self, minor: int) -> Card | None:
        return next((card for card in self.cards if card.minor == minor), None)

    def node_label(self, key: str) -> str:
        return self.cluster.node.labels.get(key, "") if self.cluster.node else ""

    def node_annotation(self, key: str) -> str:
        return self.cluster.node.annotations.get(key, "") if self.cluster.node else ""

    def grants(self, pod: Pod) -> Iterator[tuple[Container, Grant]]:
        if grants := self.cluster.grants.get(pod.uid):
            for container in pod.containers:
                if container.name in grants.containers:
                    yield container, grants.containers[container.name]

    def size(self, device: Device) -> tuple[float, int | None]:
        """The device's share of its card, and its memory."""
        card = self.card_by_uuid[device.gpu_uuid]
        for instance in card.instances:
            if instance.uuid == device.mig_uuid:
                return card.size_of(instance), card.memory_of(instance)
        return 1.0, card.memory_total


@dataclass
class Findings:
    allocations: dict[tuple[str, str, Device], Allocation] = field(default_factory=dict)
    sharing: dict[str, Sharing] = field(default_factory=dict)  # by card UUID, where not exclusive
    unresolved: set[str] = field(default_factory=set)  # pods that hold something unidentified
    unlisted: set[tuple[str, str]] = field(default_factory=set)

    def add(self, allocation: Allocation) -> None:
        """A second hold by the same container on the same device adds to the first."""
        key = allocation.uid, allocation.container, allocation.device
        if first := self.allocations.get(key):
            allocation = replace(
                first,
                share=first.share + allocation.share,
                memory=first.memory and allocation.memory and first.memory + allocation.memory,
                evidence=f"{first.evidence}; {allocation.evidence}",
            )
        self.allocations[key] = allocation

    def pick_instance(
        self, facts: Facts, pod: Pod, card: Card, candidates: Sequence[Instance]
    ) -> Device | None:
        """Where the cluster does not name an instance: one the pod runs on, else a free one."""
        running = facts.in_use.get(pod.uid, frozenset())
        busy = {device for devices in facts.in_use.values() for device in devices}
        taken = {device for _, _, device in self.allocations}
        devices = [Device(card.uuid, each.uuid) for each in candidates]
        return min(
            devices,
            key=lambda device: (device in taken, device not in running, device in busy),
            default=None,
        )
