"""Slices from a store, a few nodes at a time.

Only the samples next to an edge travel. For all between, the server gives each series' highest.
"""

import itertools
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from gputally.chargeback import timeline
from gputally.chargeback.period import Window
from gputally.chargeback.readings import Track
from gputally.chargeback.store import Metric, Store, gather
from gputally.chargeback.timeline import HEARTBEAT, HORIZON, Timeline
from gputally.chargeback.usage import (
    CONTAINER_INFO,
    INFO_LABELS,
    METERS,
    Amounts,
    Entry,
    Labels,
    MeterName,
    Presence,
    SeriesKey,
    Slice,
    parse_since,
    since_of,
)
from gputally.clients.http import TooMuchError
from gputally.clients.prometheus import exposed

NODES_AT_ONCE = 10

Openings = Mapping[SeriesKey, Amounts]
Progress = Callable[[int, int], None]  # nodes done, and in all

_CHARGED = Metric("gputally_tenant_charged_seconds_total")
_OVERWRITTEN = (
    "Every series, even a card's, is in namespace {!r}: the scraper seems to overwrite that label. "
    "Use --by tenant, or scrape with honor_labels and without enforcedNamespaceLabel."
)


async def read(
    store: Store,
    edges: Sequence[int],
    meters: Collection[MeterName],
    progress: Progress,
    openings: Openings | None = None,
) -> AsyncIterator[Slice]:
    """The slices between `edges`. `openings` are the readings that closed the day before."""
    nodes, notes = await _survey(store, edges)
    done, size = 0, NODES_AT_ONCE
    while batch := nodes[done : done + size]:
        progress(done, len(nodes))
        try:
            lines = await timeline.fetch(store, batch, edges)
            slices = await _Batch(store, edges, lines, openings).read(meters)
        except TooMuchError:
            if len(batch) == 1:
                raise
            size = len(batch) // 2
            continue
        done += len(batch)
        for part in slices:
            yield replace(part, notes=notes)


async def _survey(store: Store, edges: Sequence[int]) -> tuple[list[str], tuple[str, ...]]:
    """The nodes to read: those in the period, and those whose outage may span all of it."""
    start, end = edges[0], edges[-1]
    earlier, later, cards, tenants = await gather(
        [
            store.series(HEARTBEAT, (start - HORIZON, start)),
            store.series(HEARTBEAT, (end, end + HORIZON)),
            store.series(HEARTBEAT, (start, end + timeline.NEAR)),
            store.series(_CHARGED, (start, end)),
        ]
    )

    def nodes(*lists: list[Labels]) -> set[str]:
        return {exposed(labels, "node") for listed in lists for labels in listed}

    namespaces = {exposed(labels, "namespace") for labels in (*cards, *tenants)}
    overwritten = cards and tenants and len(namespaces) == 1
    notes = (_OVERWRITTEN.format(*namespaces),) if overwritten else ()
    return sorted(nodes(cards, tenants) | (nodes(earlier) & nodes(later))), notes


class _Tracks(dict[tuple[str, ...], Track]):
    """Tracks by a meter's label values, of which the first two are `node` and `since`."""

    def __missing__(self, values: tuple[str, ...]) -> Track:
        track = self[values] = Track(parse_since(*values[:2]))
        return track


class _Batch:
    def __init__(
        self,
        store: Store,
        edges: Sequence[int],
        lines: Mapping[str, Timeline],
        openings: Openings | None,
    ) -> None:
        self._store, self._lines, self._openings = store, lines, openings
        self._windows = list(itertools.pairwise(edges))
        found = {node: [line.edge(at) for at in edges] for node, line in lines.items()}
        self._edges = {node: [edge for edge, _ in pairs] for node, pairs in found.items()}
        # For each node, the indexes of the edges that each window serves.
        self._before = {
            node: _indexes([line.lookback(edges[0]), *self._windows])
            for node, line in lines.items()
        }
        self._after = {
            node: _indexes(
                # An archived day has settled the first edge already.
                None if index == 0 and openings is not None else window
                for index, (_, window) in enumerate(pairs)
            )
            for node, pairs in found.items()
        }

    async def read(self, meters: Collection[MeterName]) -> list[Slice]:
        entries: list[dict[SeriesKey, Entry]] = [{} for _ in self._windows]
        owners = await self._owners() if "container" in meters else {}
        labelled: dict[SeriesKey, Labels] = {}

        async def enter(meter: MeterName, metric: str) -> None:
            for (key, counter), track in (await self._tracks(meter, metric)).items():
                if (labels := labelled.get(key)) is None:
                    labels = labelled[key] = _labels(meter, key)
                    if meter == "container":
                        labels |= owners.get(labels["uid"], dict.fromkeys(INFO_LABELS, ""))
                edges = self._edges[labels["node"]]
                for index, rise, closing in track.rises(edges):
                    if (entry := entries[index].get(key)) is None:
                        entry = entries[index][key] = Entry(meter, labels, {}, {})
                    entry.amounts[counter], entry.closing[counter] = rise, closing

        await gather(enter(meter, metric) for meter in meters for metric in METERS[meter].counters)
        return [
            Slice(*window, [found[key] for key in sorted(found)], self._presences(window, found))
            for window, found in zip(self._windows, entries, strict=True)
        ]

    async def _tracks(self, meter: MeterName, metric: str) -> dict[tuple[SeriesKey, str], Track]:
        counter = METERS[meter].counters[metric]
        by = METERS[meter].labels if counter else (*METERS[meter].labels, "state")
        found = _Tracks()
        highest = await self._store.reduce("max", Metric(metric), by, _by_window(self._before))
        following = await self._store.reduce("min", Metric(metric), by, _by_window(self._after))
        for values, points in highest:
            _merge(found[values].highest, points, self._before[values[0]], max)
        for values, points in following:
            _merge(found[values].following, points, self._after[values[0]], min)

        size, tracks, undated = len(METERS[meter].labels), {}, set()
        for values, track in found.items():
            key, name = (meter, *values[:size]), counter or values[size]
            if opening := (self._openings or {}).get(key, {}).get(name):
                track.highest[0] = opening
            if track.needs_lowest(self._edges[values[0]][0]):
                undated.add(values[0])
            tracks[key, name] = track
        wanted = dict.fromkeys(self._windows, undated)
        for values, points in await self._store.reduce("min", Metric(metric), by, wanted):
            track, least = found[values], min(points.values())
            track.lowest = least if track.lowest is None else min(least, track.lowest)
        return tracks

    async def _owners(self) -> dict[str, Labels]:
        """Pods' labels by UID. If they changed, the choice is at least the same on every run."""
        wanted = _by_window({node: self._before[node] | self._after[node] for node in self._lines})
        by = ("node", "uid", *INFO_LABELS)
        found = await self._store.reduce("max", Metric(CONTAINER_INFO), by, wanted)
        keys = sorted({key for key, _ in found})
        return {uid: dict(zip(INFO_LABELS, info, strict=True)) for _, uid, *info in keys}

    def _presences(self, window: Window, entries: Mapping[SeriesKey, Entry]) -> list[Presence]:
        found = {node: line.presence(*window) for node, line in self._lines.items()}
        for entry in entries.values():
            node = entry.labels["node"]
            if entry.meter != "card" or not (presence := found[node]):
                continue
            since = since_of(entry.labels)
            opens = window == self._windows[0] and self._edges[node][0].saw_birth(since)
            # Counted from 0, it speaks for the time before its first sample too.
            born = max(self._windows[0][0], since)
            if (opens or entry.amounts == entry.closing) and born < presence.first.at:
                found[node] = replace(presence, first=replace(presence.first, at=born))
        return [entries for entries in found.values() if entries]


def _labels(meter: MeterName, key: SeriesKey) -> Labels:
    return dict(zip(METERS[meter].labels, key[1:], strict=True))


def _indexes(windows: Iterable[Window | None]) -> dict[Window, list[int]]:
    indexes = defaultdict(list)
    for index, window in enumerate(windows):
        if window:
            indexes[window].append(index)
    return indexes


def _by_window(by_node: Mapping[str, Collection[Window]]) -> dict[Window, set[str]]:
    return timeline.group((window, node) for node, windows in by_node.items() for window in windows)


def _merge(
    into: dict[int, float],
    points: Mapping[Window, float],
    indexes: Mapping[Window, list[int]],
    choose: Callable[[float, float], float],
) -> None:
    for window, value in points.items():
        for index in indexes.get(window, ()):
            into[index] = choose(value, into.get(index, value))
