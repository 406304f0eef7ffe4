"""The ledger. It reads no clock and no file, so a month can be replayed in seconds."""

import logging
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gputally.ledger import lines, step
from gputally.ledger.books import Account, Books, Closed, Kind, Moment
from gputally.ledger.lines import Roster
from gputally.model.counters import Counters, Series
from gputally.model.snapshot import CardUsage

# How long a series that has ended is still served. A tenant's outlasts a day's Prometheus outage.
KEEP_SECONDS: dict[Kind, float] = {"containers": 300, "tenants": 86400, "cards": 86400}
MAX_ENDED_SERIES = 2000  # of containers, and of tenants
MAX_GAP_SECONDS = 31 * 86400  # across a reboot, a longer one is taken for a wrong clock
_CLOCK_STEP_SECONDS = 1.0

log = logging.getLogger("gputally")


class Ledger:
    def __init__(self, books: Books, patience: float) -> None:
        """A sample speaks for the time since the one before, if that is at most `patience`."""
        self.books = books
        self._patience = patience
        self._sampled = False  # by this run

    @classmethod
    def begin(cls, node: str, moment: Moment, patience: float) -> "Ledger":
        return cls(Books(node, moment.wall, moment), patience)

    def notice(self, cards: Sequence[CardUsage], roster: Roster, moment: Moment) -> None:
        """Take note of allocations between samples, since a pod can come and go within one."""
        self._follow_clock(moment)
        self._update_lines(cards, roster, moment.wall)

    def advance(self, cards: Sequence[CardUsage], roster: Roster, moment: Moment) -> None:
        """Count the time since the last sample."""
        books = self.books
        self._follow_clock(moment)
        start, end = books.moment.wall, max(books.moment.wall, moment.wall)
        measured = self._sampled and end - start <= self._patience
        span = step.Span(start, end, measured, roster.api_up and roster.kubelet_up)
        rows = self._update_lines(cards, roster, end)
        present = {card.gpu_uuid: card for card in cards}
        all_seen = any(card.up for card in cards) and "" not in present
        for uuid, book in list(books.cards.items()):
            if all_seen and uuid not in present and not book.lines:  # taken out of the node
                books.close("cards", books.cards.pop(uuid).account)
                continue
            step.post(books, book, present.get(uuid), rows.get(uuid, {}), span)
        books.moment, self._sampled = replace(moment, wall=end), True
        for uuid, book in books.cards.items():
            lines.close_lines(books, book, rows.get(uuid, {}))
        self._retire(end)

    def counters(self) -> Counters:
        found: dict[Kind, list[Series]] = {kind: [] for kind in KEEP_SECONDS}
        for kind, account in self._accounts():
            found[kind].append(account.series())
        for each in self.books.closed:
            found[each.kind].append(each.series)
        containers, tenants, cards = map(tuple, found.values())
        return Counters(self.books.moment.wall, "", containers, tenants, cards)

    def start_new_series(self, served: Counters) -> None:
        """End each series at its served value, and carry what came after it into a new one."""
        last = {
            (each.since, *each.labels.items()): each
            for each in (*served.containers, *served.tenants, *served.cards)
        }
        for kind, account in list(self._accounts()):
            if old := last.get((account.since, *account.labels.items())):
                self.books.closed.append(Closed(kind, old, self.books.moment.wall))
                account.since = max(round((served.as_of or 0) * 1000), old.since + 1)
                for name, amount in old.totals.items():
                    account.totals[name] -= amount

    def _accounts(self) -> Iterator[tuple[Kind, Account]]:
        for book in self.books.cards.values():
            yield "cards", book.account
            yield from (("containers", line.account) for line in book.lines.values())
        yield from (("tenants", account) for account in self.books.tenants.values())

    def _update_lines(
        self, cards: Sequence[CardUsage], roster: Roster, now: float
    ) -> dict[str, lines.Rows]:
        named = [card for card in cards if card.gpu_uuid]  # one lost from the start has no UUID
        rows = {card.gpu_uuid: lines.rows_of(card) for card in named}
        lines.end_lines(self.books, rows, roster, now)
        for card in named:
            lines.open_lines(self.books, card, rows[card.gpu_uuid], roster, now)
        return rows

    def _follow_clock(self, moment: Moment) -> None:
        """Elapsed time is the uptime's. If the wall clock jumped, the books' times move with it."""
        books, last = self.books, self.books.moment
        elapsed = moment.uptime - last.uptime
        if moment.boot != last.boot or elapsed < 0:
            gap = moment.wall - last.wall
            elapsed = gap if 0 <= gap <= MAX_GAP_SECONDS else 0
        jump = moment.wall - last.wall - elapsed
        if abs(jump) < _CLOCK_STEP_SECONDS:
            return
        log.warning("the clock jumped by %+.0f s; the ledger counts the time that passed", jump)
        books.moment = Moment(last.wall + jump, moment.uptime - elapsed, moment.boot)
        books.began = books.moment.wall  # the cluster's earlier timestamps are by the old clock
        books.closed = [replace(each, at=each.at + jump) for each in books.closed]
        books.released_at = {key: at + jump for key, at in books.released_at.items()}
        for _, account in self._accounts():
            account.active_at += jump
        for book in books.cards.values():
            book.unknown_until += jump
            book.meter_read_at += jump
            for line in book.lines.values():
                line.confirmed_at += jump
                line.held_from += jump
                line.held_until = None if line.held_until is None else line.held_until + jump
                line.ends_at = None if line.ends_at is None else line.ends_at + jump

    def _retire(self, now: float) -> None:
        books = self.books
        books.closed = [each for each in books.closed if now - each.at < KEEP_SECONDS[each.kind]]
        if (excess := len(books.closed) - MAX_ENDED_SERIES) > 0:
            oldest = [each for each in books.closed if each.kind == "containers"][:excess]
            dropped = set(map(id, oldest))
            books.closed = [each for each in books.closed if id(each) not in dropped]
        crowded = len(books.tenants) > MAX_ENDED_SERIES
        keep = KEEP_SECONDS["containers" if crowded else "tenants"]
        for key in [key for key, each in books.tenants.items() if now - each.active_at >= keep]:
            del books.tenants[key]
            for book in books.cards.values():  # a credit that no later seconds came to settle
                book.due["idle"] = book.due.get("idle", 0) + book.due.pop(key, 0)
