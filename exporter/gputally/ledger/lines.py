"""Keeping a line, with its series, for each container that holds or uses a device."""

from gputally.ledger.books import Books, CardBook, Holder, Line, LineKey, TenantKey
from gputally.model.cluster import provisional_uid
from gputally.model.counters import CARD_STATES, USAGE_COUNTERS
from gputally.model.snapshot import CardUsage, ContainerUsage, container_labels, info_labels

Rows = dict[LineKey, ContainerUsage]


def holder_of(line: Line) -> Holder:
    labels = line.account.labels
    return Holder(provisional_uid(labels["namespace"], labels["pod"]), labels["container"])


def open_lines(books: Books, card: CardUsage, now: float) -> Rows:
    """Give each of the card's rows a line, whose series has the row's labels."""
    book = _card_book(books, card)
    rows = {LineKey(row.uid, row.container, row.mig_uuid): row for row in card.containers}
    for key, row in rows.items():
        line, labels = book.lines.get(key), container_labels(card, row)
        if line and card.sharing == "unknown":  # as after a restart; it is no change
            labels["sharing"] = line.account.labels["sharing"]
        if line is None or line.account.labels != labels:
            account = books.open_account(labels, USAGE_COUNTERS)
            tenant = TenantKey(
                row.identity.tenant, row.namespace, card.model, labels["sharing"], row.mig_profile
            )
            if line:
                books.close("containers", line.account)
                line.account, line.tenant = account, tenant
            else:
                line = book.lines[key] = Line(row.uid, account, tenant, now)
        line.account.info = info_labels(row)
    return rows


def close_lines(books: Books, book: CardBook, rows: Rows) -> None:
    """After a step, close the lines that now neither hold nor use the card."""
    for key, line in list(book.lines.items()):
        if line.ends_at is not None:
            line.share, line.held_until, line.ends_at = 0, None, None
        if line.held_until is None and key not in rows:
            books.close("containers", book.lines.pop(key).account)


def close_card(books: Books, uuid: str) -> None:
    book = books.cards.pop(uuid)
    books.close("cards", book.account)
    for line in book.lines.values():
        books.close("containers", line.account)
        if line.held_until is not None:
            books.released_at[holder_of(line)] = line.held_until


def _card_book(books: Books, card: CardUsage) -> CardBook:
    labels = {"gpu": str(card.gpu), "gpu_uuid": card.gpu_uuid, "model": card.model}
    book = books.cards.get(card.gpu_uuid)
    if book is None:
        book = books.cards[card.gpu_uuid] = CardBook(books.open_account(labels, CARD_STATES))
    elif book.account.labels != labels:
        books.close("cards", book.account)
        book.account = books.open_account(labels, CARD_STATES)
    return book
