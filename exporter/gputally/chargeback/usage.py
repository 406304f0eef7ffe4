"""What a source hands on. An archive stores these records: a change needs a new version there."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from gputally.errors import InputError
from gputally.model import Record
from gputally.model.counters import USAGE_COUNTERS

MeterName = Literal["tenant", "container", "card"]
Labels = dict[str, str]
Amounts = dict[str, float]  # by counter, or by a card's state
SeriesKey = tuple[str, ...]

CARD_SECONDS = "gputally_gpu_seconds_total"
CONTAINER_INFO = "gputally_container_info"
INFO_LABELS = ("workload_kind", "workload", "user")


class Meter(NamedTuple):
    """A family of ledger counters."""

    labels: tuple[str, ...]  # that tell its series apart; any other label is the scraper's
    counters: Mapping[str, str]  # by metric; empty where the label `state` names the counter


_WHO = ("node", "since", "tenant", "namespace", "sharing", "mig_profile")
METERS: dict[MeterName, Meter] = {
    "card": Meter(
        ("node", "since", "gpu", "gpu_uuid", "model"),
        {CARD_SECONDS: "", "gputally_gpu_energy_joules_total": "energy_joules"},
    ),
    "tenant": Meter(
        (*_WHO, "model"), {f"gputally_tenant_{name}_total": name for name in USAGE_COUNTERS}
    ),
    "container": Meter(
        (*_WHO, "pod", "uid", "container", "gpu", "gpu_uuid", "mig_uuid"),
        {f"gputally_container_{name}_total": name for name in USAGE_COUNTERS},
    ),
}


class Entry(Record, frozen=True):
    """How far the counters of one series rose within a slice."""

    meter: MeterName
    labels: Labels
    amounts: Amounts
    closing: Amounts  # their readings at its end

    @property
    def key(self) -> SeriesKey:
        return (self.meter, *(self.labels[name] for name in METERS[self.meter].labels))


class Sighting(Record, frozen=True):
    """One end of a node's time within a slice."""

    at: int
    cards: tuple[str, ...]  # the UUIDs that it had then
    estimated: int = 0  # for how long, inwards from `at`, an outage had to be interpolated


class Presence(Record, frozen=True):
    """The time of one node that a slice's entries speak for."""

    node: str
    first: Sighting
    last: Sighting
    hours: tuple[int, ...] | None = None  # the ends of the clock hours in which it has samples
    scrape_interval: int = 0


class Slice(Record, frozen=True):
    """All that is known of some nodes between two edges."""

    start: int
    end: int
    entries: list[Entry]
    nodes: list[Presence]
    notes: tuple[str, ...] = ()


def since_of(labels: Labels) -> int:
    return parse_since(labels["node"], labels["since"])


def parse_since(node: str, since: str) -> int:
    if not (since.isascii() and since.isdigit() and len(since) < 16):
        raise InputError(
            f"a counter of node {node!r} has no valid `since` label, so a restart "
            "cannot be told from use",
            "remove the relabelling that drops or changes it",
        )
    return int(since)
