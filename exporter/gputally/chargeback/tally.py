"""Slices summed into the cells that a report needs: one for each row, price and slice."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gputally.chargeback.rates import Product
from gputally.chargeback.usage import Amounts, Entry, Slice

DIMENSIONS = ("namespace", "tenant", "workload", "pod", "user", "model", "sharing", "node")
# A name alone does not tell a workload or a pod from another.
_COLUMNS = {
    "workload": ("namespace", "workload_kind", "workload"),
    "pod": ("namespace", "pod", "uid"),
}
_OF_CONTAINERS = {"workload_kind", "workload", "pod", "uid", "user"}
_ACCOUNT = ("node", "tenant", "namespace", "model", "sharing", "mig_profile")
_NOISE = 1e-9  # as a part of the whole

Group = tuple[str | None, ...]  # None: the tenant used it, but its container's samples are lost


class Cell(NamedTuple):
    start: int  # of its slice
    group: Group
    node: str  # empty unless nodes are kept apart
    product: Product


class Pool(NamedTuple):
    """One node's cards of one model."""

    node: str
    model: str


def add_to(total: Amounts, amounts: Amounts, scale: float = 1) -> None:
    for name, amount in amounts.items():
        total[name] = total.get(name, 0) + amount * scale


class Tally:
    def __init__(self, by: Sequence[str], *, keep_nodes: bool = False) -> None:
        self.columns = tuple(dict.fromkeys(c for name in by for c in _COLUMNS.get(name, (name,))))
        self.needs_containers = bool(_OF_CONTAINERS & set(self.columns))
        self.keep_nodes = keep_nodes
        self.cells: dict[Cell, Amounts] = defaultdict(dict)
        # By each slice's start: the cards' counters, with `charged` and energy less the tenants'.
        self._pools: dict[Pool, dict[int, Amounts]] = defaultdict(lambda: defaultdict(dict))

    def add(self, part: Slice) -> None:
        accounts: dict[tuple[str, ...], Amounts] = defaultdict(dict)
        for entry in part.entries:
            if entry.meter == "tenant":
                add_to(accounts[tuple(entry.labels[name] for name in _ACCOUNT)], entry.amounts)
            elif entry.meter == "card":
                pool = Pool(entry.labels["node"], entry.labels["model"])
                add_to(self._pools[pool][part.start], entry.amounts)
        containers = _containers_by_account(part.entries) if self.needs_containers else {}
        for account, amounts in accounts.items():
            labels = dict(zip(_ACCOUNT, account, strict=True))
            taken = {
                "charged": amounts.get("charged_seconds", 0),
                "energy_joules": amounts.get("energy_joules", 0),
            }
            add_to(self._pools[Pool(labels["node"], labels["model"])][part.start], taken, -1)
            node = labels["node"] if self.keep_nodes else ""
            product = Product(labels["model"], labels["sharing"], labels["mig_profile"])
            for own, share in _divide(amounts, containers.get(account, [])):
                if any(share.values()):
                    group = tuple(labels.get(name, own.get(name)) for name in self.columns)
                    add_to(self.cells[Cell(part.start, group, node, product)], share)

    def remainders(self) -> Iterator[tuple[str, Cell, Amounts]]:
        """Capacity that is in no row. The energy that no tenant took goes with what was idle."""
        for (node, model), slices in self._pools.items():
            charged = _spread(
                {at: amounts.get("charged", 0) for at, amounts in slices.items()}, 1.0
            )
            energy = _spread(
                {at: amounts.get("energy_joules", 0) for at, amounts in slices.items()}, 0
            )
            for start, amounts in slices.items():
                cell = Cell(start, (), node if self.keep_nodes else "", Product(model))
                for kind in ("idle", "other", "unknown", "unattributed"):
                    seconds = charged[start] if kind == "unattributed" else amounts.get(kind, 0)
                    joules = energy[start] if kind == "idle" else 0
                    if seconds or joules:
                        yield kind, cell, {"seconds": seconds, "energy_joules": joules}


def _containers_by_account(entries: Sequence[Entry]) -> dict[tuple[str, ...], list[Entry]]:
    cards = [entry.labels for entry in entries if entry.meter == "card"]
    models = {card["gpu_uuid"]: card["model"] for card in cards}
    found = defaultdict(list)
    for entry in entries:
        if entry.meter == "container":
            labels = entry.labels | {"model": models.get(entry.labels["gpu_uuid"], "")}
            found[tuple(labels[name] for name in _ACCOUNT)].append(entry)
    return found


def _divide(whole: Amounts, containers: Iterable[Entry]) -> list[tuple[dict[str, str], Amounts]]:
    """A tenant's amounts among its containers, so that the total is the same for every --by."""
    claimed: Amounts = {}
    for container in containers:
        add_to(claimed, container.amounts)
    fit = {
        name: min(1, whole.get(name, 0) / claim) if claim else 0 for name, claim in claimed.items()
    }
    parts = [
        (entry.labels, {name: amount * fit[name] for name, amount in entry.amounts.items()})
        for entry in containers
    ]
    rest = {name: amount - claimed.get(name, 0) for name, amount in whole.items()}
    noise = {name: max(whole[name] * _NOISE, 1e-6 if claimed else 0) for name in whole}
    return [*parts, ({}, {name: amount for name, amount in rest.items() if amount > noise[name]})]


def _spread(differences: dict[int, float], noise: float) -> dict[int, float]:
    """Spreads their sum over the slices where they are positive, to undo interpolation."""
    net, gross = sum(differences.values()), sum(max(0, rise) for rise in differences.values())
    scale = net / gross if net > noise else 0
    return {at: max(0, rise) * scale for at, rise in differences.items()}
