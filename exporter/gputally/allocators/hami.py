"""HAMi."""

import contextlib

import msgspec

from gputally.allocators import vgpu
from gputally.allocators.facts import Facts, Findings
from gputally.model.cluster import Container, Pod
from gputally.model.hardware import Card, Instance

_PREFIXES = ("hami.io", "hami.sh", "4pd.io")
ANNOTATIONS = tuple(f"{prefix}/vgpu-devices-allocated" for prefix in _PREFIXES)
MIG_ANNOTATION = "hami.io/vgpu-mig-allocations"  # completed after binding, so it is not pinned


class Registered(msgspec.Struct):
    """A card in the node's annotation. Since 2.8 it is JSON, with zeros left out."""

    id: str
    count: int = 0
    devmem: int = 0
    mode: str = ""


class _Placement(msgspec.Struct):
    start: int = 0


class _MigAllocation(msgspec.Struct):
    gpu: str = msgspec.field(name="gpuUUID", default="")
    uuid: str = msgspec.field(name="migUUID", default="")
    profile: str = ""
    placement: _Placement = msgspec.field(default_factory=_Placement)


def parse_register(text: str) -> list[Registered]:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=list[Registered])
    rows = (entry.split(",") for entry in text.split(":"))
    return [
        Registered(row[0], int(row[1]), int(row[2]), row[8] if len(row) > 8 else "")
        for row in rows
        if len(row) >= 7 and vgpu.is_number(row[1]) and vgpu.is_number(row[2])
    ]


def registered(facts: Facts) -> list[Registered]:
    texts = (facts.node_annotation(f"{prefix}/node-nvidia-register") for prefix in _PREFIXES)
    return parse_register(next(filter(None, texts), ""))


def allocate(facts: Facts, found: Findings) -> None:
    dialect = vgpu.Dialect(
        setting="hami",
        names=facts.resources.hami,
        annotations=ANNOTATIONS,
        registered_memory={entry.id: entry.devmem for entry in registered(facts)},
        unit=lambda card: 1,
        directories=_directories,
        instances=_named_instances,
    )
    vgpu.allocate(facts, found, dialect)


def _directories(pod: Pod, container: Container, slot: int) -> tuple[str, ...]:
    return (f"{pod.uid}_{container.name}",)


def _named_instances(pod: Pod, card: Card) -> list[Instance]:
    try:
        text = pod.annotations.get(MIG_ANNOTATION, "")
        allocations = msgspec.json.decode(text, type=list[_MigAllocation])
    except (msgspec.DecodeError, RecursionError):
        return []
    return [
        instance
        for allocation in allocations
        for instance in card.instances
        if instance.uuid == allocation.uuid
        or (
            not allocation.uuid
            and (allocation.gpu, allocation.profile) == (card.uuid, instance.profile)
            and instance.start in (allocation.placement.start, None)
        )
    ]
