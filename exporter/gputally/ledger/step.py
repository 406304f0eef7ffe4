"""One card over the time between two samples."""

from dataclasses import dataclass
from typing import NamedTuple

from gputally.ledger import energy
from gputally.ledger.books import Account, Books, CardBook, Line
from gputally.ledger.lines import Rows, tenant_labels
from gputally.model.counters import CARD_STATES, USAGE_COUNTERS
from gputally.model.snapshot import CardUsage

_NEGLIGIBLE = 1e-9


class Span(NamedTuple):
    start: float
    end: float
    measured: bool  # the sample at its end speaks for all of it
    current: bool  # no pod can be missing for lack of an answer

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass(slots=True)
class _Claim:
    """A line's amounts within the span, in GPU-seconds and byte-seconds."""

    line: Line
    allocated: float
    compute: float | None = None
    charged: float = 0
    memory: float = 0


def post(books: Books, book: CardBook, card: CardUsage | None, rows: Rows, span: Span) -> None:
    measured = span.measured and bool(card and card.up)
    _settle_the_past(books, book, span)
    claims = [_claim(line, rows if measured else {}, key, span) for key, line in book.lines.items()]
    seconds = span.seconds
    other = card.other_claimed_ratio * seconds if card and measured else 0
    # HAMi can allocate more than a card, and the claims on any card can pass 1.
    allocated_scale = _scale_to(seconds, sum(each.allocated for each in claims))
    charged_scale = _scale_to(seconds, other + sum(each.charged for each in claims))
    for each in claims:
        each.allocated *= allocated_scale
        each.charged *= charged_scale
        _post_claim(books, book, each, span, allocated_scale)

    other *= charged_scale
    free = max(0, seconds - other - sum(each.charged for each in claims))
    known = measured and span.current and card is not None and card.sharing != "unknown"
    _owe(book, "other", other)
    _owe(book, "idle" if known else "unknown", free)
    if seconds:
        book.free_share = free / seconds
        book.unknown_until = book.unknown_until if known else span.end
    _pay(books, book, seconds)
    book.account.active_at = span.end
    if card and card.up:
        _post_energy(books, book, card, claims, span._replace(measured=measured))


def _scale_to(room: float, wanted: float) -> float:
    return room / wanted if wanted > room else 1.0


def _claim(line: Line, rows: Rows, key: str, span: Span) -> _Claim:
    held = 0.0
    if line.held_until is not None:
        until = span.end if line.ends_at is None else line.ends_at
        held = max(0, until - line.held_until)
        line.held_until += held
    claim = _Claim(line, line.share * held, charged=line.share * held)
    if row := rows.get(key):
        # The driver averages compute over the span; memory is only that of its last moment.
        present = held if row.allocated_ratio else span.seconds
        claim.compute = None if row.compute_ratio is None else row.compute_ratio * span.seconds
        claim.memory = (row.memory_used_bytes or 0) * present
        claim.charged = max(claim.allocated, claim.compute or 0, (row.memory_ratio or 0) * present)
    return claim


def _post_claim(books: Books, book: CardBook, claim: _Claim, span: Span, scale: float) -> None:
    line = claim.line
    line.allocated_rate, line.measured = line.share * scale, claim.compute is not None
    if line.held_until is None:
        line.charged_unheld += claim.charged
    amounts = {"allocated_seconds": claim.allocated, "memory_byte_seconds": claim.memory}
    if claim.compute is None:
        amounts["unmeasured_seconds"] = claim.allocated
    else:
        amounts["compute_seconds"] = claim.compute
        amounts["unused_seconds"] = max(0, claim.allocated - claim.compute)
    _add(books, line, amounts).active_at = span.end
    _charge(book, line, claim.charged)


def _settle_the_past(books: Books, book: CardBook, span: Span) -> None:
    """Starts and ends that were learned late, and lie in seconds that are already counted."""
    late: list[tuple[Line, float]] = []
    refunded = 0.0
    for line in book.lines.values():
        if line.held_until is None:
            continue
        until = span.start if line.ends_at is None else min(span.start, line.ends_at)
        if line.held_until < until:
            late.append((line, until - line.held_until))
            line.held_until = until
        elif line.ends_at is not None and line.held_until > line.ends_at:
            amount = line.allocated_rate * (line.held_until - line.ends_at)
            kind = "unused_seconds" if line.measured else "unmeasured_seconds"
            _add(books, line, {"allocated_seconds": -amount, kind: -amount})
            _charge(book, line, -amount)
            _owe(book, "unknown" if line.ends_at < book.unknown_until else "idle", amount)
            line.held_until, refunded = line.ends_at, refunded + amount
    if not late:
        return
    # Only what no one else was charged for can be given out again.
    longest = max(seconds for _, seconds in late)
    wanted = [max(0, line.share * seconds - line.charged_unheld) for line, seconds in late]
    scale = _scale_to(book.free_share * longest + refunded, sum(wanted))
    was_unknown = span.start - longest < book.unknown_until
    for (line, seconds), amount in zip(late, wanted, strict=True):
        taken = _take_free(book, amount * scale, was_unknown)
        allocated = min(line.share * seconds, taken + line.charged_unheld)
        _add(books, line, {"allocated_seconds": allocated, "unmeasured_seconds": allocated})
        _charge(book, line, taken)
        line.allocated_rate, line.charged_unheld = allocated / seconds, 0


def _take_free(book: CardBook, wanted: float, unknown_first: bool) -> float:
    taken = 0.0
    for state in ("unknown", "idle") if unknown_first else ("idle", "unknown"):
        counted = book.account.totals[state] + book.due.get(state, 0)
        part = max(0, min(wanted - taken, counted))
        _owe(book, state, -part)
        taken += part
    return taken


def _charge(book: CardBook, line: Line, seconds: float) -> None:
    line.account.add("charged_seconds", seconds)
    _owe(book, line.tenant, seconds)


def _owe(book: CardBook, payee: str, seconds: float) -> None:
    book.due[payee] = book.due.get(payee, 0) + seconds


def _pay(books: Books, book: CardBook, seconds: float) -> None:
    """Hand out exactly the step's seconds, so that the states always sum to the time elapsed."""
    owed = {payee: amount for payee, amount in book.due.items() if amount > 0}
    scale = _scale_to(seconds, sum(owed.values()))
    for payee, amount in owed.items():
        paid = amount * scale
        book.due[payee] -= paid
        book.account.add(payee if payee in CARD_STATES else "charged", paid)
        if payee not in CARD_STATES:
            account = _tenant(books, payee)
            account.add("charged_seconds", paid)
            account.active_at = max(account.active_at, books.moment.wall)
    book.due = {payee: due for payee, due in book.due.items() if abs(due) > _NEGLIGIBLE}


def _post_energy(
    books: Books, book: CardBook, card: CardUsage, claims: list[_Claim], span: Span
) -> None:
    joules = energy.read_meter(book, card, span.end, span.seconds, span.measured)
    if joules is None:
        return
    book.account.add("energy_joules", joules.card)
    others = sum(each.compute_ratio or 0 for each in card.others) if span.measured else 0
    parts = energy.split(
        joules.step,
        book.floor_watts or 0,
        span.seconds,
        [(each.allocated, each.compute) for each in claims],
        others * span.seconds,
    )
    for each, part in zip(claims, parts, strict=True):
        _add(books, each.line, {"energy_joules": part})


def _add(books: Books, line: Line, amounts: dict[str, float]) -> Account:
    """To the container and to its tenant, whose account is returned."""
    tenant = _tenant(books, line.tenant)
    for name, amount in amounts.items():
        line.account.add(name, amount)
        tenant.add(name, amount)
    return tenant


def _tenant(books: Books, key: str) -> Account:
    if key not in books.tenants:
        books.tenants[key] = books.open_account(tenant_labels(key), USAGE_COUNTERS)
    return books.tenants[key]
