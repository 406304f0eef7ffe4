"""Sizing and packing each pool of nodes, and summing up the result."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from gputally.model import Record
from gputally.reconfigure import ControlError
from gputally.reconfigure.cluster import NodeView, Survey
from gputally.reconfigure.geometry import geometry_of
from gputally.reconfigure.kube import ApiError
from gputally.reconfigure.objects import Pod, counts_devices, is_gpu_resource
from gputally.reconfigure.outcome import in_effect
from gputally.reconfigure.plan.blockers import blockers
from gputally.reconfigure.setups import NvidiaSetup
from gputally.reconfigure.suggest.history import History, Holding, Peak
from gputally.reconfigure.suggest.packing import Host, Item, Packing, pack
from gputally.reconfigure.suggest.pools import Kind, Pool
from gputally.reconfigure.suggest.sizing import TOO_LITTLE_HISTORY, Need, Policy, Sizer, asked_for
from gputally.reconfigure.target import Wish


class Advice(Record, frozen=True):
    """These fields, and those of the next two, are public: `-o json` prints them."""

    namespace: str
    workload: str
    container: str
    model: str
    pods: int
    pending: int
    hours_seen: float
    peak_memory_bytes: int | None
    peak_compute_ratio: float | None
    size_now: str
    size: str
    request: dict[str, int]  # empty if it stays as it is
    nodes: tuple[str, ...]  # where its pods would go
    note: str


class Cards(Record, frozen=True):
    model: str
    in_use: int
    needed: int


class Suggestion(Record, frozen=True):
    workloads: tuple[Advice, ...]
    nodes: tuple[Wish, ...]
    emptied_nodes: tuple[str, ...]
    cards: tuple[Cards, ...]
    pods_restarted: int
    pending_placed: int
    pending_unplaced: int
    notes: tuple[str, ...]


def suggest(
    survey: Survey, views: Sequence[NodeView], history: History, policy: Policy
) -> Suggestion:
    advisers: dict[Pool, Adviser] = {}
    notes = []
    for view in views:
        try:
            pool, pods = _pool_of(survey, view, history), _gpu_pods(view, history)
        except ApiError:
            raise
        except ControlError as error:
            notes.append(f"{view.node.name} is left out: {error}")
            continue
        adviser = advisers.setdefault(pool, Adviser(pool, history, policy))
        adviser.add_node(view.node.name, view.node.metadata.labels, pods)
    pending = [each for each in survey.pending if any(map(counts_devices, each.requests))]
    for pod in pending:
        if taker := next((each for each in advisers.values() if each.could_serve(pod)), None):
            taker.add_pending(pod)
    return _sum_up([each.conclude() for each in advisers.values()], len(pending), notes, policy)


def _pool_of(survey: Survey, view: NodeView, history: History) -> Pool:
    cards = set(history.cards.get(view.node.name, ()))
    if len(cards) != 1:
        raise ControlError("its cards differ" if cards else "Prometheus has no present figures")
    if view.node.spec.unschedulable or view.node.status.is_down:
        raise ControlError("it is cordoned or not Ready")
    [(model, memory)] = cards
    if view.plugin.role != "nvidia":
        if in_effect(view).hami_mode == "mig":
            raise ControlError("its plugin cuts MIG instances on demand")
        return Pool("hami" if view.plugin.role == "hami" else "volcano", model, memory)
    setup = NvidiaSetup(survey, view)
    kind: Kind = "mps" if setup.config.method == "mps" else "time-slicing"
    if setup.manager and geometry_of(model) and setup.pinned_strategy != "none":
        kind = "mig-single" if setup.pinned_strategy == "single" else "mig"
    return Pool(kind, model, memory)


def _gpu_pods(view: NodeView, history: History) -> list[tuple[Pod, list[Holding]]]:
    found = []
    for each in blockers(view, in_effect(view), needs_idle_cards=False):
        if not each.pod or each.pod.is_kai_fraction:
            raise ControlError(f"{each.name} cannot be moved or resized")
        if not (holdings := history.holdings.get(each.pod.metadata.uid)):
            raise ControlError(f"Prometheus shows no allocation for {each.name}")
        found.append((each.pod, holdings))
    return found


def _sum_up(parts: list[Suggestion], pending: int, notes: list[str], policy: Policy) -> Suggestion:
    workloads = [each for part in parts for each in part.workloads]
    wishes = [each for part in parts for each in part.nodes]
    in_use, needed = Counter[str](), Counter[str]()
    for each in (each for part in parts for each in part.cards):
        in_use[each.model] += each.in_use
        needed[each.model] += each.needed
    if short := sum(each.note == TOO_LITTLE_HISTORY for each in workloads):
        notes.append(
            f"{TOO_LITTLE_HISTORY} for {short} of {len(workloads)} workloads, which keep their "
            f"size: each needs {policy.least_history / 3600:g} h of use; wait, or lower "
            "--min-history"
        )
    if any(each.mode == "time-slicing" for each in wishes):
        notes.append("time-slicing enforces no share: a pod can take another's memory")
    placed = sum(each.pending_placed for each in parts)
    return Suggestion(
        workloads=tuple(sorted(workloads, key=lambda each: (each.namespace, each.workload))),
        nodes=tuple(sorted(wishes, key=lambda each: each.name)),
        emptied_nodes=tuple(sorted(each for part in parts for each in part.emptied_nodes)),
        cards=tuple(Cards(model, in_use[model], needed[model]) for model in sorted(in_use)),
        pods_restarted=sum(each.pods_restarted for each in parts),
        pending_placed=placed,
        pending_unplaced=pending - placed,
        notes=tuple(notes),
    )


class Adviser:
    """For one pool. Add its nodes first, then the pods that wait."""

    def __init__(self, pool: Pool, history: History, policy: Policy) -> None:
        self._pool, self._history = pool, history
        self._sizer = Sizer(pool, history, policy)
        self._labels: list[dict[str, str]] = []
        self._hosts: list[Host] = []
        self._pending: list[Item] = []
        self._items: dict[Need, set[Item]] = defaultdict(set)

    def add_node(
        self, name: str, labels: dict[str, str], pods: Sequence[tuple[Pod, list[Holding]]]
    ) -> None:
        items = []
        for pod, holdings in pods:
            needs = self._sizer.of_running(pod, holdings)
            items.append(self._item(pod, needs, [e for e in needs if self._changes(pod, e)]))
        held = [each for _, holdings in pods for each in holdings]
        # Only a MIG layout decides which card a pod gets. Otherwise cards are counted by shares.
        shares = math.ceil(sum(each.share for each in held) - 1e-6)
        touched = len({each.card for each in held})
        in_use = touched if self._pool.kind == "mig" else min(touched, shares)
        self._labels.append(labels)
        self._hosts.append(Host(name, len(self._history.cards[name]), in_use, tuple(items)))

    def could_serve(self, pod: Pod) -> bool:
        pool, names = self._pool, list(filter(is_gpu_resource, pod.requests))
        geometry = geometry_of(pool.model) if pool.kind.startswith("mig") else None
        profiles = {"", *(each.name for each in geometry.profiles)} if geometry else {""}
        asked = {each.profile for each in asked_for(pod, pool.memory)}
        return (
            any(each.startswith("volcano.sh/") for each in names) == (pool.kind == "volcano")
            and (pool.kind in ("hami", "volcano") or all(map(counts_devices, names)))
            and bool(asked)
            and asked <= profiles
            and any(pod.spec.node_selector.items() <= each.items() for each in self._labels)
        )

    def add_pending(self, pod: Pod) -> None:
        needs = self._sizer.of_pending(pod)
        self._pending.append(self._item(pod, needs, needs))

    def _changes(self, pod: Pod, need: Need) -> bool:
        return need.size != need.now or self._pool.resource(need.size) not in pod.requests

    def _item(self, pod: Pod, needs: list[Need], changing: Iterable[Need]) -> Item:
        item = Item(
            str(pod.ref),
            tuple(each.size for each in needs),
            frozenset("/".join(each.workload[:3]) for each in changing),
            any(each.size > each.now for each in needs),
        )
        for need in needs:
            self._items[need].add(item)
        return item

    def conclude(self) -> Suggestion:
        pool, packing = self._pool, pack(self._pool, self._hosts, self._pending)
        changed = [each for each in self._hosts if each.name in packing.cards]
        filled = {name: cards for name, cards in packing.cards.items() if any(cards)}
        targets = {name: pool.target(cards) for name, cards in filled.items()}
        in_use = sum(each.cards_in_use for each in self._hosts)
        return Suggestion(
            workloads=tuple(self._advice(packing)),
            nodes=tuple(Wish(**msgspec.structs.asdict(t), name=n) for n, t in targets.items() if t),
            emptied_nodes=tuple(e.name for e in changed if e.items and e.name not in filled),
            cards=(Cards(pool.model, in_use, packing.cards_in_use),),
            pods_restarted=sum(len(each.items) for each in changed),
            pending_placed=len(self._pending) - len(packing.unplaced),
            pending_unplaced=len(packing.unplaced),
            notes=(),
        )

    def _advice(self, packing: Packing) -> Iterator[Advice]:
        pool, pending = self._pool, set(self._pending)
        for need, items in sorted(self._items.items()):
            workload, peak = need.workload, self._history.peaks.get(need.workload, Peak())
            nodes = {packing.placements[each].node for each in items if each in packing.placements}
            note = need.note
            if not nodes and need.size != need.now:
                is_short = need.size > need.now or items & pending
                note = "no card has room for it" if is_short else "resizing it would free no card"
            yield Advice(
                namespace=workload.namespace,
                workload=f"{workload.kind}/{workload.name}",
                container=workload.container,
                model=pool.model,
                pods=len(items),
                pending=len(items & pending),
                hours_seen=round(peak.seconds_seen / 3600, 1),
                peak_memory_bytes=None if peak.memory is None else int(peak.memory),
                peak_compute_ratio=peak.compute,
                size_now=pool.sizes[need.now].name,
                size=pool.sizes[need.size].name,
                request=pool.request(need.size) if nodes else {},
                nodes=tuple(sorted(nodes)),
                note=note,
            )
