"""Whether memory is short on a device at one look, and through whom."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gputally.model import MIB, Record, total
from gputally.model.groups import group_by
from gputally.model.memory import PodOnDevice, is_card_full, is_over, is_resolved, is_squatter
from gputally.model.snapshot import CardUsage, ContainerUsage, InstanceUsage

_COMPUTE_INSTANCE = re.compile(r"\d+c\.(.+)")  # as in 1c.3g.40gb
_DRIVERS_BYTES = 64 * MIB  # a pod that has all but these is squeezed by no one


class Memory(NamedTuple):
    """The memory of a card or a MIG instance, and the containers that draw on it."""

    mig_uuid: str
    mig_profile: str
    total_bytes: int | None
    used_bytes: int | None
    containers: Sequence[ContainerUsage]

    def pods(self) -> dict[str, list[ContainerUsage]]:
        return group_by(self.containers, lambda container: container.uid)


class Shortage(Record, frozen=True):
    """Pods are given by UID."""

    total_bytes: int
    used_bytes: int
    full: bool
    over: frozenset[str]  # beyond their share, while it is full or a neighbour is squeezed
    squatters: frozenset[str]  # the same, with no share at all
    squeezed: frozenset[str]  # less is free than the rest of their share


def over_memory(card: CardUsage) -> set[str]:
    """The UIDs of the pods that use more than their share, while a neighbour cannot get the rest
    of its own or the card or instance is full."""
    found = filter(None, map(shortage, memories(card)))
    return {uid for short in found for uid in short.over}


def memories(card: CardUsage) -> Iterator[Memory]:
    """The card's memory or, under MIG, that of each instance."""
    if not card.instances:
        yield Memory("", "", card.memory_total_bytes, card.memory_used_bytes, card.containers)
    for instances in group_by(card.instances, _pool).values():
        uuids = {instance.mig_uuid for instance in instances}
        yield Memory(
            instances[0].mig_uuid,
            instances[0].mig_profile,
            sum(instance.memory_total_bytes for instance in instances),
            total(instance.memory_used_bytes for instance in instances),
            [container for container in card.containers if container.mig_uuid in uuids],
        )


def shortage(memory: Memory) -> Shortage | None:
    """None while there is enough, and where that is not known."""
    if not memory.total_bytes or memory.used_bytes is None:
        return None
    full = is_card_full(memory.used_bytes, memory.total_bytes)
    if not full and not any(map(_may_exceed, memory.containers)):  # nearly every look ends here
        return None
    pods, free = memory.pods(), max(0, memory.total_bytes - memory.used_bytes)
    over = frozenset(uid for uid, pod in pods.items() if is_over(pod))
    squatters = frozenset(uid for uid, pod in pods.items() if is_squatter(pod) and used_by(pod))
    squeezed = frozenset(
        uid
        for uid, pod in pods.items()
        if _rest_of_share(pod) > free and memory.used_bytes - (used_by(pod) or 0) > _DRIVERS_BYTES
    )
    if full or (squeezed and (over or squatters)):
        return Shortage(memory.total_bytes, memory.used_bytes, full, over, squatters, squeezed)
    return None


def used_by(pod: PodOnDevice) -> int | None:
    return total(container.memory_used_bytes for container in pod)


def held_by(pod: PodOnDevice) -> int | None:
    held = total(container.memory_allocated_bytes for container in pod)
    return held if is_resolved(pod) else None


def _pool(instance: InstanceUsage) -> str:
    """Compute instances share their GPU instance's memory, of which only the profile is told."""
    divided = _COMPUTE_INSTANCE.fullmatch(instance.mig_profile)
    return divided[1] if divided else instance.mig_uuid


def _may_exceed(container: ContainerUsage) -> bool:
    return (container.memory_used_bytes or 0) > (container.memory_allocated_bytes or 0)


def _rest_of_share(pod: PodOnDevice) -> int:
    used, held = used_by(pod), held_by(pod)
    return 0 if used is None or held is None else held - used
