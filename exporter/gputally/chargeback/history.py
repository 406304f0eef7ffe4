"""A period's slices: days that the archive has from there, and the rest from the store."""

import itertools
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence

from gputally.chargeback import prometheus
from gputally.chargeback.archive import Archive, pack
from gputally.chargeback.period import HOUR, Period, Window
from gputally.chargeback.store import Store
from gputally.chargeback.usage import METERS, Slice

CLOSED_AFTER = HOUR  # for samples that are still on their way to the store


async def read(
    archive: Archive, store: Store | None, period: Period, now: int, progress: prometheus.Progress
) -> AsyncIterator[Slice]:
    archived = archive.days()
    windows = itertools.pairwise(period.edges(daily=True))
    for is_archived, run in itertools.groupby(windows, archived.__contains__):
        days = list(run)
        if is_archived:
            for day in days:
                for part in archive.read(day):
                    yield part
        elif store:
            eve = period.day_of(days[0][0] - 1)
            openings = _closings(archive, eve) if eve in archived and eve[1] == days[0][0] else None
            closed: dict[Window, list[bytes]] = defaultdict(list)
            async for part in prometheus.read(store, _edges(days), METERS, progress, openings):
                day = (part.start, part.end)
                is_closed = day == period.day_of(part.start) and part.end + CLOSED_AFTER <= now
                if is_closed and part.entries:
                    closed[day].append(pack(part))
                yield part
            if closed:
                archive.store(closed)


def _edges(days: Sequence[Window]) -> list[int]:
    return [days[0][0], *(end for _, end in days)]


def _closings(archive: Archive, day: Window) -> prometheus.Openings:
    """A day's last readings. The next opens with them, and so bills what an outage hid."""
    return {entry.key: entry.closing for part in archive.read(day) for entry in part.entries}
