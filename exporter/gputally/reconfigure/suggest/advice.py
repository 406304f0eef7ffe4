"""Sizing and packing each pool of nodes, and summing up the result."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal

import msgspec

from gputally.model import Record
from gputally.reconfigure.errors import ChangeError
from gputally.reconfigure.geometry import geometry_of
from gputally.reconfigure.nvidia_setup import NvidiaSetup
from gputally.reconfigure.objects import Pod, counts_devices, is_gpu_resource
from gputally.reconfigure.plan.blockers import blockers
from gputally.reconfigure.setups import setup_of
from gputally.reconfigure.state import ClusterState, NodeView
from gputally.reconfigure.suggest.history import History, Holding, Peak
from gputally.reconfigure.suggest.packing import Host, Item, Packing, pack
from gputally.reconfigure.suggest.pools import Kind, Pool
from gputally.reconfigure.suggest.sizing import TOO_LITTLE_HISTORY, Need, Policy, Sizer, asked_for
from gputally.reconfigure.target import NodeTarget

HOURS_PER_MONTH = 730


class Advice(Record, frozen=True):
    """The size for one workload. These fields and those of the next two are public in JSON."""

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
    nodes: tuple[NodeTarget, ...]
    emptied_nodes: tuple[str, ...]
    cards: tuple[Cards, ...]
    pods_restarted: int
    pending_placed: int
    pending_unplaced: int
    notes: tuple[str, ...]

    @property
    def gpus_freed(self) -> int:
        return sum(cards.in_use - cards.needed for cards in self.cards)

    def monthly_worth(self, hourly_price: Callable[[str], Decimal]) -> Decimal:
        """What the freed cards cost in a month, given the price of each model."""
        freed = {cards.model: cards.in_use - cards.needed for cards in self.cards}
        hourly = sum((hourly_price(model) * n for model, n in freed.items() if n), Decimal())
        return hourly * HOURS_PER_MONTH


def suggest(state: ClusterState, history: History, policy: Policy) -> Suggestion:
    advisers: dict[Pool, Adviser] = {}
    notes = []
    for view in state.views.values():
        try:
            pool, pods = _pool_of(state, view, history), _gpu_pods(state, view, history)
        except ChangeError as error:
            notes.append(f"{view.node.name} is left out: {error}")
            continue
        adviser = advisers.setdefault(pool, Adviser(pool, history, policy))
        adviser.add_node(view.node.name, view.node.metadata.labels, pods)
    pending = [pod for pod in state.pending if any(map(counts_devices, pod.requests))]
    for pod in pending:
        if taker := next(
            (adviser for adviser in advisers.values() if adviser.could_serve(pod)), None
        ):
            taker.add_pending(pod)
    return _sum_up(
        [adviser.conclude() for adviser in advisers.values()], len(pending), notes, policy
    )


def _pool_of(state: ClusterState, view: NodeView, history: History) -> Pool:
    cards = set(history.cards.get(view.node.name, ()))
    if len(cards) != 1:
        raise ChangeError("its cards differ" if cards else "Prometheus has no present figures")
    if view.node.spec.unschedulable or view.node.status.is_down:
        raise ChangeError("it is cordoned or not Ready")
    [(model, memory)] = cards
    if view.plugin.role != "nvidia":
        if setup_of(state, view).in_effect().hami_mode == "mig":
            raise ChangeError("its plugin cuts MIG instances on demand")
        return Pool("hami" if view.plugin.role == "hami" else "volcano", model, memory)
    setup = NvidiaSetup(state, view)
    kind: Kind = "mps" if setup.config.method == "mps" else "time-slicing"
    if setup.manager and geometry_of(model) and setup.pinned_strategy != "none":
        kind = "mig-single" if setup.pinned_strategy == "single" else "mig"
    return Pool(kind, model, memory)


def _gpu_pods(
    state: ClusterState, view: NodeView, history: History
) -> list[tuple[Pod, list[Holding]]]:
    found = []
    for blocker in blockers(view, setup_of(state, view).in_effect(), needs_idle_cards=False):
        if not blocker.pod or blocker.pod.is_kai_fraction:
            raise ChangeError(f"{blocker.name} cannot be moved or resized")
        if not (holdings := history.holdings.get(blocker.pod.metadata.uid)):
            raise ChangeError(f"Prometheus shows no allocation for {blocker.name}")
        found.append((blocker.pod, holdings))
    return found


def _sum_up(parts: list[Suggestion], pending: int, notes: list[str], policy: Policy) -> Suggestion:
    workloads = [advice for part in parts for advice in part.workloads]
    targets = [target for part in parts for target in part.nodes]
    in_use, needed = Counter[str](), Counter[str]()
    for cards in (cards for part in parts for cards in part.cards):
        in_use[cards.model] += cards.in_use
        needed[cards.model] += cards.needed
    if short := sum(advice.note == TOO_LITTLE_HISTORY for advice in workloads):
        notes.append(
            f"{TOO_LITTLE_HISTORY} for {short} of {len(workloads)} workloads, which keep their "
            f"size: each needs {policy.least_history / 3600:g} h of use; wait, or lower "
            "--min-history"
        )
    if any(target.mode == "time-slicing" for target in targets):
        notes.append("time-slicing enforces no share: a pod can take another's memory")
    placed = sum(part.pending_placed for part in parts)
    return Suggestion(
        workloads=tuple(sorted(workloads, key=lambda advice: (advice.namespace, advice.workload))),
        nodes=tuple(sorted(targets, key=lambda target: target.name)),
        emptied_nodes=tuple(sorted(name for part in parts for name in part.emptied_nodes)),
        cards=tuple(Cards(model, in_use[model], needed[model]) for model in sorted(in_use)),
        pods_restarted=sum(part.pods_restarted for part in parts),
        pending_placed=placed,
        pending_unplaced=pending - placed,
        notes=tuple(notes),
    )


class Adviser:
    """Works out the suggestion for one pool. Add its nodes first, then the pods that wait."""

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
            items.append(
                self._item(pod, needs, [need for need in needs if self._changes(pod, need)])
            )
        held = [holding for _, holdings in pods for holding in holdings]
        # Only a MIG layout decides which card a pod gets. Otherwise cards are counted by shares.
        shares = math.ceil(sum(holding.share for holding in held) - 1e-6)
        touched = len({holding.card for holding in held})
        in_use = touched if self._pool.kind == "mig" else min(touched, shares)
        self._labels.append(labels)
        self._hosts.append(Host(name, len(self._history.cards[name]), in_use, tuple(items)))

    def could_serve(self, pod: Pod) -> bool:
        pool, names = self._pool, list(filter(is_gpu_resource, pod.requests))
        geometry = geometry_of(pool.model) if pool.kind.startswith("mig") else None
        profiles = (
            {"", *(profile.name for profile in geometry.plain_profiles)} if geometry else {""}
        )
        asked = {holding.profile for holding in asked_for(pod, pool.memory)}
        return (
            any(name.startswith("volcano.sh/") for name in names) == (pool.kind == "volcano")
            and (pool.kind in ("hami", "volcano") or all(map(counts_devices, names)))
            and bool(asked)
            and asked <= profiles
            and any(pod.spec.node_selector.items() <= labels.items() for labels in self._labels)
        )

    def add_pending(self, pod: Pod) -> None:
        needs = self._sizer.of_pending(pod)
        self._pending.append(self._item(pod, needs, needs))

    def _changes(self, pod: Pod, need: Need) -> bool:
        return need.size != need.now or self._pool.resource(need.size) not in pod.requests

    def _item(self, pod: Pod, needs: list[Need], changing: Iterable[Need]) -> Item:
        item = Item(
            str(pod.ref),
            tuple(need.size for need in needs),
            frozenset("/".join(need.workload[:3]) for need in changing),
            any(need.size > need.now for need in needs),
        )
        for need in needs:
            self._items[need].add(item)
        return item

    def conclude(self) -> Suggestion:
        pool, packing = self._pool, pack(self._pool, self._hosts, self._pending)
        changed = [host for host in self._hosts if host.name in packing.cards]
        filled = {name: cards for name, cards in packing.cards.items() if any(cards)}
        targets = {name: pool.target(cards) for name, cards in filled.items()}
        in_use = sum(host.cards_in_use for host in self._hosts)
        return Suggestion(
            workloads=tuple(self._advice(packing)),
            nodes=tuple(
                NodeTarget(**msgspec.structs.asdict(t), name=n) for n, t in targets.items() if t
            ),
            emptied_nodes=tuple(
                host.name for host in changed if host.items and host.name not in filled
            ),
            cards=(Cards(pool.model, in_use, packing.cards_in_use),),
            pods_restarted=sum(len(host.items) for host in changed),
            pending_placed=len(self._pending) - len(packing.unplaced),
            pending_unplaced=len(packing.unplaced),
            notes=(),
        )

    def _advice(self, packing: Packing) -> Iterator[Advice]:
        pool, pending = self._pool, set(self._pending)
        for need, items in sorted(self._items.items()):
            workload, peak = need.workload, self._history.peaks.get(need.workload, Peak())
            nodes = {packing.placements[item].node for item in items if item in packing.placements}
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
