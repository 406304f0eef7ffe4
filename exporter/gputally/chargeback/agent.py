"""One slice from an agent's own /metrics: all that its counters hold."""

from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from gputally.chargeback.period import SECOND
from gputally.chargeback.usage import (
    CONTAINER_INFO,
    INFO_LABELS,
    METERS,
    Entry,
    Labels,
    Presence,
    SeriesKey,
    Sighting,
    Slice,
    since_of,
)
from gputally.clients.http import HttpClient
from gputally.errors import ServerError

_METER_OF = {metric: name for name, meter in METERS.items() for metric in meter.counters}
_COUNTED_TO = "gputally_ledger_timestamp_seconds"


async def read(client: HttpClient, now: int) -> Slice:
    try:
        families = text_string_to_metric_families((await client.get("/metrics")).decode())
        samples = [sample for family in families for sample in family.samples]
    except (ValueError, IndexError):
        samples = []
    entries: dict[SeriesKey, Entry] = {}
    owners = {each.labels["uid"]: each.labels for each in samples if each.name == CONTAINER_INFO}
    for sample in samples:
        if meter := _METER_OF.get(sample.name):
            labels = {name: sample.labels.get(name, "") for name in METERS[meter].labels}
            if meter == "container":
                labels |= {
                    name: owners.get(labels["uid"], {}).get(name, "") for name in INFO_LABELS
                }
            entry = Entry(meter, labels, {}, {})
            entry = entries.setdefault(entry.key, entry)
            counter = METERS[meter].counters[sample.name] or sample.labels["state"]
            entry.amounts[counter] = entry.closing[counter] = sample.value

    cards: dict[str, list[Labels]] = defaultdict(list)
    for entry in entries.values():
        if entry.meter == "card":
            cards[entry.labels["node"]].append(entry.labels)
    if not cards:
        raise ServerError(
            f"{client.name} serves no ledger counters",
            "check that it is a gputally agent, or give one that has just started ten seconds",
        )
    clocks = {e.labels["node"]: round(e.value * SECOND) for e in samples if e.name == _COUNTED_TO}
    nodes = [_presence(node, each, clocks.get(node, now)) for node, each in cards.items()]
    start, end = min(each.first.at for each in nodes), max(each.last.at for each in nodes)
    return Slice(start, end, list(entries.values()), nodes)


def _presence(node: str, cards: list[Labels], now: int) -> Presence:
    began = min(map(since_of, cards))
    first = tuple(each["gpu_uuid"] for each in cards if since_of(each) == began)
    last = tuple(each["gpu_uuid"] for each in cards)
    return Presence(node, Sighting(began, first), Sighting(max(began + 1, now), last))
