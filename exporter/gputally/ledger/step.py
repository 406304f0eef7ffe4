"""One card over the time between two samples."""

from dataclasses import dataclass
from typing import NamedTuple

from gputally.ledger import energy
from gputally.ledger.books import Account, Books, CardBook, CardState, Line, Payee, TenantKey
from gputally.ledger.lines import Rows
from gputally.model.charge import Claim, charge, scale_to
from gputally.model.counters import USAGE_COUNTERS
from gputally.model.snapshot import CardUsage, ContainerUsage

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
class _Use:
    """A line's amounts within the span, in GPU-seconds and byte-seconds."""

    line: Line
    allocated: float
    compute: float | None = None
    memory_share: float = 0
    memory: float = 0
    charged: float = 0


def post(books: Books, book: CardBook, card: CardUsage | None, rows: Rows, span: Span) -> None:
    seen = card if span.measured and card and card.up else None
    _settle_the_past(books, book, span)
    uses = [_use(line, rows.get(key) if seen else None, span) for key, line in book.lines.items()]
    seconds = span.seconds
    claims = [Claim(use.allocated, use.compute or 0, use.memory_share) for use in uses]
    charges = charge(seconds, claims, seen.other_claimed_ratio * seconds if seen else 0)
    # HAMi can allocate more than a card.
    allocated_scale = scale_to(seconds, sum(use.allocated for use in uses))
    for use, charged in zip(uses, charges.containers, strict=True):
        use.allocated, use.charged = use.allocated * allocated_scale, charged
        _post_use(books, book, use, span, allocated_scale)
    _owe(book, "other", charges.other)
    _post_free(book, seen, charges.free, span)
    _pay(books, book, seconds)
    book.account.active_at = span.end
    if card and card.up:
        _post_energy(books, book, card, uses, span._replace(measured=seen is not None))


def _use(line: Line, row: ContainerUsage | None, span: Span) -> _Use:
    held = 0.0
    if line.held_until is not None:
        until = line.confirmed_at if line.ends_at is None else line.ends_at
        held = max(0, min(until, span.end) - line.held_until)
        line.held_until += held
    use = _Use(line, max(0, line.share * held + line.correction))
    line.correction = 0
    if row:
        # The driver averages compute over the span; memory is only that of its last moment.
        present = held if row.allocated_ratio else span.end - max(span.start, line.held_from)
        use.compute = None if row.compute_ratio is None else row.compute_ratio * span.seconds
        use.memory = (row.memory_used_bytes or 0) * max(0, present)
        use.memory_share = (row.memory_ratio or 0) * max(0, present)
    return use


def _post_free(book: CardBook, card: CardUsage | None, free: float, span: Span) -> None:
    """What no one was charged for is idle only as far as that was seen."""
    unconfirmed = any(
        line.held_until is not None and line.ends_at is None and line.confirmed_at < span.end
        for line in book.lines.values()
    )
    unexplained = idle = 0.0
    if card and span.current and not unconfirmed:
        # It takes nothing from the holders, since it may be one of theirs.
        unexplained = min(free, card.unexplained_ratio * span.seconds)
        idle = min(free - unexplained, card.max_idle_ratio * span.seconds)
    unknown = free - unexplained - idle
    _owe(book, "other", unexplained)
    _owe(book, "idle", idle)
    _owe(book, "unknown", unknown)
    if span.seconds:
        book.free_share = (idle + unknown) / span.seconds
        book.unknown_until = span.end if unknown > _NEGLIGIBLE else book.unknown_until


def _post_use(books: Books, book: CardBook, use: _Use, span: Span, scale: float) -> None:
    line = use.line
    line.allocated_rate, line.measured = line.share * scale, use.compute is not None
    if line.held_until is None or line.held_until < span.end - _NEGLIGIBLE:
        line.charged_unheld += max(0, use.charged - use.allocated)
    amounts = {"allocated_seconds": use.allocated, "memory_byte_seconds": use.memory}
    if use.compute is None:
        amounts["unmeasured_seconds"] = use.allocated
    else:
        amounts["compute_seconds"] = use.compute
        amounts["unused_seconds"] = max(0, use.allocated - use.compute)
    _add(books, line, amounts).active_at = span.end
    _charge(book, line, use.charged)


def _settle_the_past(books: Books, book: CardBook, span: Span) -> None:
    """Starts and ends that were learned late, and lie in seconds that are already counted."""
    late: list[tuple[Line, float]] = []
    refunded = 0.0
    for line in book.lines.values():
        if line.held_until is None:
            continue
        until = min(span.start, line.confirmed_at if line.ends_at is None else line.ends_at)
        if line.held_until < until:
            late.append((line, until - line.held_until))
            line.held_until = until
        elif line.ends_at is not None and line.held_until > line.ends_at:
            amount = line.allocated_rate * (min(line.held_until, span.start) - line.ends_at)
            amount = max(0, amount)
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
    scale = scale_to(book.free_share * longest + refunded, sum(wanted))
    was_unknown = span.start - longest < book.unknown_until
    for (line, seconds), amount in zip(late, wanted, strict=True):
        taken = _take_free(book, amount * scale, was_unknown)
        allocated = min(line.share * seconds, taken + line.charged_unheld)
        _add(books, line, {"allocated_seconds": allocated, "unmeasured_seconds": allocated})
        _charge(book, line, taken)
        line.allocated_rate, line.charged_unheld = allocated / seconds, 0


def _take_free(book: CardBook, wanted: float, unknown_first: bool) -> float:
    taken = 0.0
    states: tuple[CardState, ...] = ("unknown", "idle") if unknown_first else ("idle", "unknown")
    for state in states:
        counted = book.account.totals[state] + book.due.get(state, 0)
        part = max(0, min(wanted - taken, counted))
        _owe(book, state, -part)
        taken += part
    return taken


def _charge(book: CardBook, line: Line, seconds: float) -> None:
    line.account.add("charged_seconds", seconds)
    _owe(book, line.tenant, seconds)


def _owe(book: CardBook, payee: Payee, seconds: float) -> None:
    book.due[payee] = book.due.get(payee, 0) + seconds


def _pay(books: Books, book: CardBook, seconds: float) -> None:
    """Hand out exactly the step's seconds, so that the states always sum to the time elapsed."""
    owed = {payee: amount for payee, amount in book.due.items() if amount > 0}
    scale = scale_to(seconds, sum(owed.values()))
    for payee, amount in owed.items():
        paid = amount * scale
        book.due[payee] -= paid
        book.account.add("charged" if isinstance(payee, TenantKey) else payee, paid)
        if isinstance(payee, TenantKey):
            account = _tenant(books, payee)
            account.add("charged_seconds", paid)
            account.active_at = max(account.active_at, books.moment.wall)
    book.due = {payee: due for payee, due in book.due.items() if abs(due) > _NEGLIGIBLE}


def _post_energy(
    books: Books, book: CardBook, card: CardUsage, uses: list[_Use], span: Span
) -> None:
    joules = energy.read_meter(book, card, span.end, span.seconds, span.measured)
    if joules is None:
        return
    book.account.add("energy_joules", joules.card)
    others = sum(other.compute_ratio or 0 for other in card.others) if span.measured else 0
    parts = energy.split(
        joules.step,
        book.floor_watts or 0,
        span.seconds,
        [(use.allocated, use.compute) for use in uses],
        others * span.seconds,
    )
    for use, part in zip(uses, parts, strict=True):
        _add(books, use.line, {"energy_joules": part})


def _add(books: Books, line: Line, amounts: dict[str, float]) -> Account:
    """To the container and to its tenant, whose account is returned."""
    tenant = _tenant(books, line.tenant)
    for name, amount in amounts.items():
        line.account.add(name, amount)
        tenant.add(name, amount)
    return tenant


def _tenant(books: Books, key: TenantKey) -> Account:
    if key not in books.tenants:
        books.tenants[key] = books.open_account(key._asdict(), USAGE_COUNTERS)
    return books.tenants[key]
