"""Keeping the ledger's lines in step with who holds and uses what."""

from collections.abc import Mapping, Set
from typing import NamedTuple

from gputally.ledger.books import Books, CardBook, Line
from gputally.model.cluster import Pod
from gputally.model.counters import CARD_STATES, TENANT_LABELS, USAGE_COUNTERS
from gputally.model.snapshot import CardUsage, ContainerUsage, container_labels, info_labels

# A watch is never further behind. A pod that is deleted while it waits to restart gives an earlier
# end, though it held its device until then.
_MAX_LAG_SECONDS = 65


class Roster(NamedTuple):
    """What the cluster says of the pods."""

    pods: Mapping[str, Pod] | None = None  # None until the API server has listed them
    settled: Set[str] = frozenset()  # the UIDs of those whose allocations are all known
    api_up: bool = False
    kubelet_up: bool = True


Rows = dict[str, ContainerUsage]  # by the key of each one's line


def card_book(books: Books, card: CardUsage) -> CardBook:
    labels = {"gpu": str(card.gpu), "gpu_uuid": card.gpu_uuid, "model": card.model}
    book = books.cards.get(card.gpu_uuid)
    if book is None:
        book = books.cards[card.gpu_uuid] = CardBook(books.open_account(labels, CARD_STATES))
    elif book.account.labels != labels:
        books.close("cards", book.account)
        book.account = books.open_account(labels, CARD_STATES)
    return book


def rows_of(card: CardUsage) -> Rows:
    return {f"{each.uid}/{each.container}/{each.mig_uuid}": each for each in card.containers}


def open_lines(books: Books, card: CardUsage, rows: Rows, roster: Roster, now: float) -> None:
    book = card_book(books, card)
    for key, row in rows.items():
        line, labels = book.lines.get(key), container_labels(card, row)
        if line and card.sharing == "unknown":  # as after a restart; it is no change
            labels["sharing"] = line.account.labels["sharing"]
        if line is None or line.account.labels != labels:
            account = books.open_account(labels, USAGE_COUNTERS)
            tenant = "\n".join((labels | {"model": card.model})[name] for name in TENANT_LABELS)
            if line:
                books.close("containers", line.account)
                line.account, line.tenant = account, tenant
            else:
                line = book.lines[key] = Line(row.uid, account, tenant, now)
        line.account.info = info_labels(row)
        if row.allocated_ratio:
            line.share, line.ends_at = row.allocated_ratio, None
            if line.held_until is None:
                line.held_from = line.held_until = min(now, _start_of(books, row, roster))


def tenant_labels(key: str) -> dict[str, str]:
    return dict(zip(TENANT_LABELS, key.split("\n"), strict=True))


def _start_of(books: Books, row: ContainerUsage, roster: Roster) -> float:
    pod = roster.pods.get(row.uid) if roster.pods else None
    admitted = pod.started_at if pod and pod.started_at is not None else books.moment.wall
    return max(admitted, books.began, books.released_at.get(f"{row.uid}/{row.container}", 0))


def end_lines(books: Books, rows: Mapping[str, Rows], roster: Roster, now: float) -> None:
    """Note the end of each allocation that the cluster no longer shows. Silence ends none."""
    if roster.pods is None:
        return
    holders = {row.uid for each in rows.values() for row in each.values() if row.allocated_ratio}
    for uuid, book in books.cards.items():
        card_rows = rows.get(uuid, {})
        for key, line in book.lines.items():
            if line.held_until is None or line.ends_at is not None:
                continue
            pod, row = roster.pods.get(line.uid), card_rows.get(key)
            if pod is None:  # it was deleted while the agent was away, no one knows when
                line.ends_at = max(line.confirmed_at, line.held_from)
            elif pod.ended_at is not None:
                earliest = max(line.held_from, line.confirmed_at - _MAX_LAG_SECONDS, books.began)
                line.ends_at = min(now, max(pod.ended_at, earliest))
            elif not (row and row.allocated_ratio) and (
                line.uid in holders or line.uid in roster.settled
            ):
                line.ends_at = books.released_at["/".join(key.split("/")[:2])] = now
            elif roster.api_up:
                line.confirmed_at = now
    books.released_at = {
        key: at for key, at in books.released_at.items() if key.partition("/")[0] in roster.pods
    }


def close_lines(books: Books, book: CardBook, rows: Rows) -> None:
    """After a step: the lines that now neither hold nor use the card."""
    for key, line in list(book.lines.items()):
        if line.ends_at is not None:
            line.share, line.held_until, line.ends_at = 0, None, None
        if line.held_until is None and key not in rows:
            books.close("containers", book.lines.pop(key).account)
