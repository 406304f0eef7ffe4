"""Figures and coverage as people read them."""

import datetime as dt
import math
from decimal import Decimal

from gputally.chargeback.bill import Bill, Figures
from gputally.chargeback.coverage import Gap
from gputally.chargeback.period import Window
from gputally.chargeback.tally import Group
from gputally.model.text import as_text

REMAINDERS = {
    "idle": "Idle: held by no one",
    "other": "Other: used outside pods",
    "unknown": "Unknown: not observed",
    "unattributed": "Unattributed: tenant's samples lost",
    "waived": "Waived: charged, but not paid on this basis",
}
BASES = {
    "charged": "the largest of what was held, computed and taken in memory",
    "allocated": "what was held, used or not",
    "compute": "what was computed, and what was held while that is unknown",
}


def name(value: str | None) -> str:
    return "(unattributed)" if value is None else as_text(value) or "(none)"


def shown(bill: Bill) -> list[str]:
    return [column for column in bill.columns if column != "uid"]


def title(bill: Bill, group: Group) -> str:
    values = dict(zip(bill.columns, group, strict=True))
    return " / ".join(name(values[column]) for column in shown(bill))


def bills_other_hours(bill: Bill) -> bool:
    """Whether the hours that are paid for can differ from the charged ones."""
    return bill.terms.basis != "charged" or bool(bill.terms.share_out)


def places(bill: Bill) -> int:
    """Decimals for hours: enough to show the seconds of a demo, and no more than a month needs."""
    hours = bill.total.charged_gpu_hours
    return 1 if hours >= 1000 else 2 if hours >= 10 else 4


def number(value: float | None, decimals: int) -> str:
    return "unknown" if value is None else f"{value:,.{decimals}f}"


def partly_measured(figures: Figures) -> bool:
    return figures.unmeasured_gpu_hours > figures.allocated_gpu_hours / 100


def compute(figures: Figures, decimals: int) -> str:
    at_least = figures.compute_gpu_hours is not None and partly_measured(figures)
    return ("≥" if at_least else "") + number(figures.compute_gpu_hours, decimals)


def efficiency(figures: Figures) -> str:
    if figures.efficiency is None:
        return "unknown" if figures.compute_gpu_hours is None else "-"
    return f"{figures.efficiency:.0%}"


def money(amount: Decimal | None) -> str:
    return "unknown" if amount is None else f"{amount:,f}"


def percent(ratio: float) -> str:
    """A percentage, rounded down so that 98.996% does not read as the 99% that it misses."""
    return f"{math.floor(ratio * 10000 + 1e-6) / 100:g}%"


def span(bill: Bill, window: Window) -> str:
    return " to ".join(map(bill.terms.period.text, window))


def period(bill: Bill) -> str:
    return f"{span(bill, bill.terms.period[:2])} {bill.terms.period.zone}"


def period_name(bill: Bill) -> str:
    found = bill.terms.period
    first, last = found.local(found.start).date(), found.local(found.end - 1).date()
    month = first.replace(day=1), (first.replace(day=28) + dt.timedelta(days=4)).replace(day=1)
    if found[:2] == tuple(map(found.midnight, month)):
        return f"{first:%B %Y}"
    return str(first) if first == last else f"{first} to {last}"


def coverage(bill: Bill) -> str:
    found = bill.coverage
    text = f"Coverage: there is data for {percent(found.store_ratio)} of the period"
    if not found.nodes:
        return f"{text}."
    worst = min(found.nodes, key=lambda node: node.ratio)
    if len(found.nodes) == 1:
        whose = f"{name(worst.node)}'s time"
    else:
        whose = f"the time of each of {len(found.nodes)} nodes"
    at_least = "at least " if len(found.nodes) > 1 and worst.ratio < 1 else ""
    return f"{text}, and {at_least}{percent(worst.ratio)} of {whose} is accounted for."


def gap(bill: Bill, found: Gap) -> str:
    where = "the store" if found.node is None else name(found.node)
    return f"{where}, {span(bill, (found.start, found.end))}: {found.reason}"


def remarks(bill: Bill) -> dict[str, list[str]]:
    """The remarks under each heading that has any; the gaps of the worst nodes come first."""
    found, text = bill.coverage, bill.terms.period.text
    ratios: dict[str | None, float] = {node.node: node.ratio for node in found.nodes}
    gaps = sorted(found.gaps, key=lambda gap: ratios.get(gap.node, found.store_ratio))
    lists = {
        "Gaps": [gap(bill, hole) for hole in gaps],
        "Outages that the counters bridged": [span(bill, outage) for outage in found.outages],
        "Nodes that fell silent": [
            f"{name(node.node)}, after {text(node.last)}" for node in found.silent
        ],
        "Notes": [as_text(note, 1000) for note in found.notes],
    }
    return {heading: lines for heading, lines in lists.items() if lines}
