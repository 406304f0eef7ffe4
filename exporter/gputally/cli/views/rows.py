"""Snapshots as rows: one for each pod on each device, or summed by workload, tenant or card."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from gputally.model import MIB, Record, total
from gputally.model.groups import group_by
from gputally.model.snapshot import CardUsage, ContainerUsage, OtherUsage, Snapshot

# The alerts in deploy/rules use the same three.
IDLE_BELOW = 0.01  # of what is held
LIMIT_NEAR_ABOVE = 0.95
CARD_FULL_ABOVE = 0.9
_WORTH_A_ROW = 256 * MIB  # the driver always has a few MiB that no process explains
_UNREMARKABLE_THROTTLING = ("app-clocks", "display-clocks", "sync-boost")


class Row(Record, frozen=True, kw_only=True):
    """These fields are public: `top -o json` prints them."""

    node: str = ""
    gpu: int | None = None
    gpu_uuid: str = ""
    model: str = ""
    sharing: str = ""
    gpu_memory_used_bytes: int | None = None
    gpu_memory_total_bytes: int | None = None
    mig_uuid: str = ""
    mig_profile: str = ""
    owner: str = ""  # instead of a pod: host, mps-server or unexplained
    namespace: str = ""
    pod: str = ""
    uid: str = ""
    containers: tuple[str, ...] = ()
    processes: tuple[str, ...] = ()  # their names
    tenant: str = ""
    workload_kind: str = ""
    workload: str = ""
    user: str = ""
    pods: int = 0
    memory_used_bytes: int | None = None
    memory_allocated_bytes: int | None = None
    compute_ratio: float | None = None
    allocated_ratio: float | None = None
    charged_ratio: float | None = None
    estimated: bool = False
    notes: tuple[str, ...] = ()

    @property
    def gpu_fullness(self) -> float:
        """0 if it is unknown."""
        used, size = self.gpu_memory_used_bytes, self.gpu_memory_total_bytes
        return used / size if used and size else 0


class Selection(NamedTuple):
    by: str = "pod"
    namespace: str | None = None
    uids: frozenset[str] | None = None  # of the pods that a label selector matches
    idle: bool = False
    sort_by: str | None = None

    @property
    def is_of_every_pod(self) -> bool:
        return self.namespace is None and self.uids is None

    @property
    def order(self) -> str:
        return self.sort_by or ("node" if self.by in ("pod", "gpu") else "held")

    def admits(self, row: Row) -> bool:
        if row.owner:
            return self.is_of_every_pod and self.by == "pod"
        in_namespace = self.namespace in (None, row.namespace)
        return in_namespace and (self.uids is None or row.uid in self.uids)


def select(snapshots: Sequence[Snapshot], selection: Selection) -> list[Row]:
    cards = [(each.node, card) for each in snapshots for card in each.cards]
    rows = [row for each in cards for row in rows_on(*each) if selection.admits(row)]
    if selection.by == "gpu":
        used = {(row.node, row.gpu) for row in rows}
        rows = [
            _card_row(node, card)
            for node, card in cards
            if selection.is_of_every_pod or (node, card.gpu) in used
        ]
    elif selection.by != "pod":
        names = _NAMES[selection.by]
        groups = group_by(rows, lambda row: tuple(getattr(row, name) for name in names))
        rows = [_summed(group, names) for group in groups.values()]
    if selection.idle:
        rows = [row for row in rows if "idle" in row.notes]
    return sorted(sorted(rows, key=_ORDERS["name"]), key=_ORDERS[selection.order])


def rows_on(node: str, card: CardUsage) -> Iterator[Row]:
    """A pod's containers share a row, since a sidecar may use what another was given."""
    place = _place(node, card)
    for containers in group_by(card.containers, lambda each: (each.uid, each.mig_uuid)).values():
        yield _pod_row(place, containers)
    for each in card.others:
        if (each.owner == "host" and each.processes) or (
            each.memory_used_bytes or 0
        ) > _WORTH_A_ROW:
            yield _other_row(place, each)


def _place(node: str, card: CardUsage) -> Row:
    return Row(
        node=node,
        gpu=card.gpu,
        gpu_uuid=card.gpu_uuid,
        model=card.model,
        sharing=card.sharing,
        gpu_memory_used_bytes=card.memory_used_bytes,
        gpu_memory_total_bytes=card.memory_total_bytes,
    )


def _pod_row(place: Row, containers: list[ContainerUsage]) -> Row:
    first = containers[0]
    row = replace(
        place,
        mig_uuid=first.mig_uuid,
        mig_profile=first.mig_profile,
        namespace=first.namespace,
        pod=first.pod,
        uid=first.uid,
        containers=tuple(each.container for each in containers),
        processes=tuple(one.name for each in containers for one in each.processes or ()),
        tenant=first.identity.tenant,
        workload_kind=first.identity.workload_kind,
        workload=first.identity.workload,
        user=first.identity.user,
        pods=1,
        estimated=any(each.compute_source == "estimate" for each in containers),
        **_totals(containers),
    )
    used, held = row.memory_used_bytes, row.memory_allocated_bytes
    over = bool(used and held and used > held)
    return _noted(
        row,
        squatter=any(each.unallocated for each in containers),
        over=over,
        full=not over and any(_is_near_its_limit(each, place.sharing) for each in containers),
    )


def _is_near_its_limit(container: ContainerUsage, sharing: str) -> bool:
    """By the count on which that mode's limit acts."""
    if sharing == "mps":
        used = max((each.memory_used_bytes or 0 for each in container.processes or ()), default=0)
    elif sharing in ("mig", "hami"):
        used = container.hami_memory_used_bytes or container.memory_used_bytes or 0
    else:
        return False
    limit = container.memory_allocated_bytes
    return bool(limit and used > LIMIT_NEAR_ABOVE * limit)


def _other_row(place: Row, other: OtherUsage) -> Row:
    return replace(
        place,
        owner=other.owner,
        processes=tuple(each.name for each in other.processes),
        memory_used_bytes=other.memory_used_bytes,
        memory_allocated_bytes=0,
        compute_ratio=other.compute_ratio if other.processes else None,
        allocated_ratio=0.0,
    )


def _card_row(node: str, card: CardUsage) -> Row:
    figures = _totals(card.containers) | {
        "memory_used_bytes": card.memory_used_bytes,
        "compute_ratio": card.compute_ratio,
    }
    if card.sharing == "unknown":
        figures |= {"allocated_ratio": None, "memory_allocated_bytes": None}
    row = replace(_place(node, card), pods=len({each.uid for each in card.containers}), **figures)
    return _noted(
        row,
        lost=card.up is False,
        full=row.gpu_fullness > CARD_FULL_ABOVE,
        squatter=any(each.unallocated for each in card.containers),
        slowed=any(
            on and why not in _UNREMARKABLE_THROTTLING for why, on in card.throttled.items()
        ),
    )


_NAMES = {"tenant": ("tenant",), "workload": ("tenant", "namespace", "workload_kind", "workload")}


def _summed(rows: list[Row], names: tuple[str, ...]) -> Row:
    row = Row(
        pods=len({each.uid for each in rows}),
        estimated=any(each.estimated for each in rows),
        **{name: getattr(rows[0], name) for name in names},
        **_totals(rows),
    )
    notes = {note for each in rows for note in each.notes}
    return _noted(row, **{note: note in notes for note in ("squatter", "over", "full")})


def _totals(parts: Sequence[Row] | Sequence[ContainerUsage]) -> dict[str, Any]:
    names = ("memory_used_bytes", "memory_allocated_bytes")
    ratios = ("compute_ratio", "allocated_ratio", "charged_ratio")
    return {name: total(getattr(each, name) for each in parts) for name in names + ratios}


def _noted(row: Row, **notes: bool) -> Row:
    """Unknown compute is never idle."""
    busy, held = row.compute_ratio, row.allocated_ratio or 0
    notes["idle"] = busy is not None and busy < IDLE_BELOW * held
    return replace(row, notes=tuple(note for note, applies in notes.items() if applies))


def _most_first(figure: float | None) -> tuple[bool, float]:
    return figure is None, -(figure or 0)


def _minus(one: float | None, other: float | None) -> float | None:
    return None if one is None or other is None else one - other


_ORDERS: dict[str, Callable[[Row], Any]] = {
    "node": lambda row: (row.node, row.gpu or 0, _most_first(row.memory_used_bytes)),
    "name": lambda row: (row.owner, row.namespace, row.pod, row.workload, row.tenant, row.node),
    "memory": lambda row: _most_first(row.memory_used_bytes),
    "compute": lambda row: _most_first(row.compute_ratio),
    "held": lambda row: _most_first(row.allocated_ratio),
    "unused": lambda row: _most_first(_minus(row.allocated_ratio, row.compute_ratio)),
    "over": lambda row: _most_first(_minus(row.memory_used_bytes, row.memory_allocated_bytes)),
}
