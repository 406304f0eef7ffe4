"""The earlier names of gputally.ledger.state and its records, which released docs give."""

from gputally.ledger.state import Account, Closed, Kind, Line, Moment
from gputally.ledger.state import CardState as CardBook
from gputally.ledger.state import LedgerState as Books

__all__ = ["Account", "Books", "CardBook", "Closed", "Kind", "Line", "Moment"]
