"""A change to one node, and how far it has come. This is stored in the node's annotation."""

from typing import Literal

import msgspec

from gputally.model import Record
from gputally.reconfigure.errors import ChangeError
from gputally.reconfigure.objects import Node, Ref
from gputally.reconfigure.outcome import Outcome
from gputally.reconfigure.target import Target

ANNOTATION = "gputally/sharing-change"
VERSION = 1

Phase = Literal["draining", "applying", "applied", "undoing", "rolled-back", "stuck"]


class Step(Record, frozen=True):
    """A label's value or, for HAMi and Volcano, the node's entry in their file. "" is none."""

    kind: Literal["mig", "plugin", "vgpu"]
    before: str
    after: str
    config_map: Ref | None = None

    def reversed(self) -> "Step":
        return Step(self.kind, self.after, self.before, self.config_map)


class Change(Record, frozen=True):
    """Steps and their goal. It is undone by taking them back, through the same safe states."""

    target: Target
    steps: tuple[Step, ...]
    wanted: Outcome
    # What counts as undone. A node that had drifted may come back as found, or as configured.
    original: tuple[Outcome, ...]
    needs_idle_cards: bool  # a process on the host would make it fail, or be cut off
    has_agent: bool


class Progress(Record, frozen=True, omit_defaults=True):
    version: int
    phase: Phase
    change: Change
    begun: int = 0  # steps that may have taken effect
    cordoned: bool = False  # by gputally, which therefore uncordons
    problem: str = ""
    # While draining, nothing has changed yet. Giving up then puts `previous` back.
    previous: "Progress | None" = None
    to_roll_back: bool = False
    holder: str = ""
    beat: int = 0
    lease_seconds: float = 0

    @property
    def is_open(self) -> bool:
        return self.phase in ("draining", "applying", "undoing")


class _Versioned(Record, frozen=True):
    version: int


def progress_of(node: Node) -> Progress | None:
    if not (text := node.metadata.annotations.get(ANNOTATION)):
        return None
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise ChangeError(
                f"its annotation {ANNOTATION} has version {version}", "upgrade gputally"
            )
        return msgspec.json.decode(text, type=Progress)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ChangeError(
            f"its annotation {ANNOTATION} cannot be read ({error})",
            f"check the node, then remove it: kubectl annotate node {node.name} {ANNOTATION}-",
        ) from error
