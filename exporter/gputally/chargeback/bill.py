"""A tally and prices become the bill."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Literal, NamedTuple

from gputally.chargeback.coverage import Coverage
from gputally.chargeback.money import apportion, cent_of, rounded_sum
from gputally.chargeback.period import Period, Window
from gputally.chargeback.rates import Product, Rates
from gputally.chargeback.tally import Cell, Group, Tally, add_to
from gputally.chargeback.usage import Amounts
from gputally.errors import InputError
from gputally.model.groups import group_by

Basis = Literal["charged", "allocated", "compute"]
REMAINDERS = ("idle", "other", "unknown", "unattributed", "waived")
_JOULES_PER_KWH = 3.6e6
_ZERO = Decimal(0)


class Terms(NamedTuple):
    period: Period
    basis: Basis = "charged"
    rates: Rates | None = None
    daily: bool = False
    share_out: Collection[str] = ()


@dataclass(slots=True)
class LineItem:
    """An amount of one product at one price. Rows and totals are sums of these."""

    kind: str  # "use", "shared" or one of REMAINDERS
    cell: Cell
    amounts: Amounts
    hours: float  # that are paid for
    hour_price: Decimal | None = None
    kwh_price: Decimal | None = None
    exact_cost: Decimal = _ZERO
    exact_unused_cost: Decimal = _ZERO
    cost: Decimal = _ZERO
    unused_cost: Decimal = _ZERO

    @property
    def kwh(self) -> float:
        return self.amounts.get("energy_joules", 0) / _JOULES_PER_KWH


class Figures(NamedTuple):
    """A row's figures, under their public names. None is unknown, or without a price."""

    allocated_gpu_hours: float
    compute_gpu_hours: float | None
    charged_gpu_hours: float
    unused_gpu_hours: float | None
    unmeasured_gpu_hours: float
    billed_gpu_hours: float
    shared_gpu_hours: float
    memory_gib_hours: float
    energy_kwh: float | None
    efficiency: float | None
    cost: Decimal | None
    unused_cost: Decimal | None
    shared_cost: Decimal | None


class Capacity(NamedTuple):
    gpu_hours: float
    energy_kwh: float
    cost: Decimal | None


class Price(NamedTuple):
    product: Product
    start: int  # of the first slice that has it
    per_gpu_hour: Decimal | None
    per_kwh: Decimal | None
    gpu_hours: float
    energy_kwh: float


class Row(NamedTuple):
    window: Window
    group: Group
    figures: Figures


@dataclass
class Bill:
    terms: Terms
    columns: tuple[str, ...]
    coverage: Coverage
    source: str
    has_days: bool  # no line spans a midnight
    lines: list[LineItem] = field(default_factory=list)  # that someone pays
    apart: list[LineItem] = field(default_factory=list)  # of REMAINDERS
    shared_out: list[LineItem] = field(
        default_factory=list
    )  # of REMAINDERS, but now within `lines`

    @property
    def currency(self) -> str | None:
        return self.terms.rates.currency if self.terms.rates else None

    @property
    def total(self) -> Figures:
        return self.figures(self.lines)

    @property
    def grand_total(self) -> Capacity:
        whole = self.capacity([*self.lines, *self.apart])
        return whole._replace(
            energy_kwh=whole.energy_kwh + sum(line.kwh for line in self.shared_out)
        )

    def prices(self) -> list[Price]:
        """Each price that was applied. Quantities times prices make the grand total."""
        priced = (
            line
            for line in (*self.lines, *self.apart, *self.shared_out)
            if line.hour_price is not None
        )
        groups = group_by(priced, lambda line: (line.cell.product, line.hour_price, line.kwh_price))
        found = [
            Price(
                product,
                min(line.cell.start for line in lines),
                hour,
                kwh,
                *self.capacity(lines)[:2],
            )
            for (product, hour, kwh), lines in groups.items()
        ]
        return sorted(found, key=lambda price: price[:2])

    def rows(self, *, daily: bool) -> list[Row]:
        """The rows in the order of time, and then the dearest first."""
        groups = group_by(self.lines, lambda line: (self.window(line, daily), line.cell.group))
        rows = [Row(*key, self.figures(lines)) for key, lines in groups.items()]
        return sorted(
            rows,
            key=lambda row: (row.window, -(row.figures.cost or 0), -row.figures.charged_gpu_hours),
        )

    def window(self, line: LineItem, daily: bool) -> Window:
        period = self.terms.period
        start, end = period.day_of(line.cell.start) if daily else period[:2]
        return max(start, period.start), min(end, period.end)

    def remainder(self, kind: str) -> Capacity:
        return self.capacity([line for line in self.apart if line.kind == kind])

    def capacity(self, lines: Sequence[LineItem]) -> Capacity:
        hours, kwh = sum(line.hours for line in lines), sum(line.kwh for line in lines)
        return Capacity(hours, kwh, self._money(line.cost for line in lines))

    def figures(self, lines: Sequence[LineItem]) -> Figures:
        amounts: Amounts = {}
        for line in lines:
            add_to(amounts, line.amounts)
        allocated, compute, charged, unused, unmeasured = (
            amounts.get(f"{name}_seconds", 0) / 3600
            for name in ("allocated", "compute", "charged", "unused", "unmeasured")
        )
        measured = allocated - unmeasured if allocated > unmeasured * (1 + 1e-9) else 0
        known = bool(measured or compute or not allocated)
        shared = [line for line in lines if line.kind == "shared"]
        joules = amounts.get("energy_joules")
        return Figures(
            allocated,
            compute if known else None,
            charged,
            unused if known else None,
            unmeasured,
            sum(line.hours for line in lines),
            sum(line.hours for line in shared),
            amounts.get("memory_byte_seconds", 0) / 3600 / 2**30,
            None if joules is None else joules / _JOULES_PER_KWH,
            compute / measured if measured else None,
            self._money(line.cost for line in lines),
            self._money(line.unused_cost for line in lines) if known else None,
            self._money(line.cost for line in shared),
        )

    def _money(self, amounts: Iterable[Decimal]) -> Decimal | None:
        return sum(amounts, cent_of(self.currency) * 0) if self.currency else None


def draw_up(tally: Tally, terms: Terms, coverage: Coverage, source: str, *, has_days: bool) -> Bill:
    bill = Bill(terms, tally.columns, coverage, source, has_days)
    for cell, amounts in sorted(tally.cells.items(), key=lambda item: repr(item[0])):
        bill.lines.append(
            LineItem("use", cell, amounts, _paid_seconds(amounts, terms.basis) / 3600)
        )
    remainders: dict[tuple[str, Cell], Amounts] = defaultdict(dict)
    for kind, cell, amounts in (*tally.remainders(), *_waived(bill.lines)):
        add_to(remainders[kind, cell], amounts)
    for (kind, cell), amounts in sorted(remainders.items()):
        bill.apart.append(LineItem(kind, cell, amounts, amounts["seconds"] / 3600))
    if terms.rates:
        _price([*bill.lines, *bill.apart], terms.rates, terms.period)
    _share_out(bill)
    if terms.rates:
        _round(bill, cent_of(terms.rates.currency))
    return bill


def _paid_seconds(amounts: Amounts, basis: Basis) -> float:
    """The GPU-seconds to pay for. Unknown compute is not free: it is paid as held."""
    unmeasured = amounts.get("unmeasured_seconds", 0) if basis == "compute" else 0
    return amounts.get(f"{basis}_seconds", 0) + unmeasured


def _waived(lines: Iterable[LineItem]) -> Iterator[tuple[str, Cell, Amounts]]:
    """Charged, but not paid on this basis. With it the bill still adds up to the cards."""
    pools = group_by(
        lines, lambda line: line.cell._replace(group=(), product=Product(line.cell.product.model))
    )
    for cell, pool in pools.items():
        seconds = sum(line.amounts.get("charged_seconds", 0) - line.hours * 3600 for line in pool)
        if seconds > 1e-3:
            yield "waived", cell, {"seconds": seconds}


def _price(lines: Sequence[LineItem], rates: Rates, period: Period) -> None:
    unpriced: dict[str, str] = {}
    for (start, product), alike in group_by(
        lines, lambda line: (line.cell.start, line.cell.product)
    ).items():
        day = period.local(start).date()
        per_hour = rates.price("per_gpu_hour", product, day)
        per_kwh = rates.price("per_kwh", product, day)
        if per_hour is None:
            unpriced[product.model] = min(str(day), unpriced.get(product.model, str(day)))
            continue
        for line in alike:
            line.hour_price, line.kwh_price = per_hour, per_kwh
            line.exact_cost = Decimal(line.hours) * per_hour + Decimal(line.kwh) * (per_kwh or 0)
            unused = line.amounts.get("unused_seconds", 0) / 3600
            line.exact_unused_cost = Decimal(unused) * per_hour
    if unpriced:
        models = ", ".join(f"{model!r} on {day}" for model, day in sorted(unpriced.items()))
        raise InputError(
            f"{rates.origin}: no price for {models}", "add a rate with only model and per_gpu_hour"
        )


def _share_out(bill: Bill) -> None:
    """Each model's remainder goes to its users by their hours; without any, to everyone."""
    payers = [line for line in bill.lines if line.hours]
    if not payers:
        return
    bill.shared_out = [line for line in bill.apart if line.kind in bill.terms.share_out]
    bill.apart = [line for line in bill.apart if line.kind not in bill.terms.share_out]
    users = group_by(payers, lambda line: line.cell.product.model)
    for model, pool in group_by(bill.shared_out, lambda line: line.cell.product.model).items():
        hours, cost = sum(line.hours for line in pool), sum(line.exact_cost for line in pool)
        among = users.get(model, payers)
        weight = sum(line.hours for line in among)
        for line in among:
            share = LineItem("shared", line.cell._replace(product=Product(model)), {}, 0)
            part = line.hours / weight
            bill.lines.append(replace(share, hours=hours * part, exact_cost=cost * Decimal(part)))


def _round(bill: Bill, cent: Decimal) -> None:
    """Rounds from the total down, so that rows sum to it, and each row's days to that row."""

    def hand_down(name: str, whole: Decimal, lines: list[LineItem], *levels: _Level) -> None:
        if not levels:
            exact = [getattr(line, f"exact_{name}") for line in lines]
            for line, part in zip(lines, apportion(whole, exact, cent), strict=True):
                setattr(line, name, part)
            return
        groups = list(group_by(lines, levels[0]).values())
        exact = [sum(getattr(line, f"exact_{name}") for line in group) for group in groups]
        for group, part in zip(groups, apportion(whole, exact, cent), strict=True):
            hand_down(name, part, group, *levels[1:])

    by_row: list[_Level] = [
        lambda line: line.cell.group,
        lambda line: line.kind,
        lambda line: line.cell.start,
    ]
    lines = sorted(bill.lines, key=lambda line: repr(line.cell.group))  # it decides ties
    total = rounded_sum((line.exact_cost for line in lines), cent)
    hand_down("cost", total, lines, *by_row)
    for row in group_by(lines, by_row[0]).values():
        unused = rounded_sum((line.exact_unused_cost for line in row), cent)
        if unused <= rounded_sum((line.exact_cost for line in row), cent):
            cost = sum((line.cost for line in row), _ZERO)  # which may have been rounded down
            unused = min(unused, cost)
        hand_down("unused_cost", unused, row, *by_row[1:])
    everything = rounded_sum((line.exact_cost for line in (*lines, *bill.apart)), cent)
    hand_down("cost", everything - total, bill.apart, *by_row)


_Level = Callable[[LineItem], Hashable]
