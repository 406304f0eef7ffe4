"""From a source of counters to a bill."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from gputally.chargeback import agent, history, prometheus
from gputally.chargeback.archive import Archive
from gputally.chargeback.bill import Bill, Terms, draw_up
from gputally.chargeback.coverage import Audit
from gputally.chargeback.period import Period
from gputally.chargeback.store import Store
from gputally.chargeback.tally import Tally
from gputally.chargeback.usage import MeterName, Slice
from gputally.clients.http import Connection, HttpClient
from gputally.clients.prometheus import Prometheus

_UNDATED = "An agent's totals have no dates, so the prices are those of the period's first day."


async def from_store(
    tally: Tally,
    terms: Terms,
    now: int,
    *,
    endpoint: Connection | None,
    archive: Path | None = None,
    matchers: Sequence[str] = (),
    with_days: bool = False,
    progress: prometheus.Progress = lambda done, total: None,
) -> Bill:
    """Needs an endpoint, an archive or both. `with_days` keeps days apart even if rows do not."""
    period, audit = terms.period, Audit(terms.period)
    daily = terms.daily or with_days or bool(archive)
    async with Prometheus(endpoint) if endpoint else contextlib.nullcontext() as client:
        store = Store(client, matchers) if client else None
        parts: AsyncIterator[Slice]
        if archive:
            parts = history.read(Archive(archive, period, matchers), store, period, now, progress)
        else:
            assert store
            meters: list[MeterName] = ["card", "tenant"]
            meters += ["container"] if tally.needs_containers else []
            dates = terms.rates.dates if terms.rates else ()
            edges = period.edges(daily=daily, dates=dates)
            parts = prometheus.read(store, edges, meters, progress)
        async for part in parts:
            tally.add(part)
            audit.add(part)
    names = [endpoint.name if endpoint else "", archive.name if archive else ""]
    source = " and ".join(filter(None, names)) + (f" {{{','.join(matchers)}}}" if matchers else "")
    return draw_up(tally, terms, audit.result(), source, has_days=daily)


async def from_agent(tally: Tally, terms: Terms, now: int, endpoint: Connection) -> Bill:
    """The period becomes the whole life of the agent's counters."""
    async with HttpClient(endpoint) as client:
        part = await agent.read(client, now)
    period = Period(part.start, part.end, terms.period.zone)
    dates = terms.rates.dates if terms.rates else ()
    if any(period.start < period.midnight(each) < period.end for each in dates):
        part = replace(part, notes=(_UNDATED,))
    audit = Audit(period)
    tally.add(part)
    audit.add(part)
    return draw_up(
        tally, terms._replace(period=period), audit.result(), endpoint.name, has_days=False
    )
