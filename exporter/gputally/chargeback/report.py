"""From a request to a bill."""

import contextlib
import time
from collections.abc import AsyncIterator

from msgspec.structs import replace

from gputally.chargeback import agent, history, period, prometheus
from gputally.chargeback.archive import Archive
from gputally.chargeback.bill import REMAINDERS, Bill, Terms, draw_up
from gputally.chargeback.coverage import REQUIRED, Audit
from gputally.chargeback.formats import words
from gputally.chargeback.period import SECOND, Period
from gputally.chargeback.request import Request
from gputally.chargeback.store import Store
from gputally.chargeback.tally import Tally
from gputally.chargeback.usage import MeterName, Slice
from gputally.clients.http import Connection, HttpClient
from gputally.clients.prometheus import Prometheus
from gputally.errors import GputallyError

_UNDATED = "An agent's totals have no dates, so the prices are those of the period's first day."


class CoverageError(GputallyError):
    """Too little of the period was measured. `bill` has what there is."""

    def __init__(self, bill: Bill) -> None:
        if bill.coverage.nodes:
            message, fix = f"coverage is below {REQUIRED:.0%}", "--allow-gaps reports what there is"
        else:
            message = f"{bill.source} has no gputally counters from {words.period(bill)}"
            fix = "check the period, --selector and the store's retention"
        super().__init__(message, fix, code="low-coverage")
        self.bill = bill


async def assemble(
    request: Request, progress: prometheus.Progress = lambda done, total: None
) -> Bill:
    """The bill that was asked for. One with gaps is a CoverageError, unless they are allowed."""
    now, zone = round(time.time() * SECOND), period.find_zone(request.timezone)
    tally = Tally(request.by, keep_nodes=request.format == "focus")
    shared = REMAINDERS if "all" in request.share_out else request.share_out
    terms = Terms(
        Period(now, now, zone), request.basis, request.rates, daily=request.daily, share_out=shared
    )
    if request.agent:
        bill = await _from_agent(request.agent, tally, terms, now)
    else:
        chosen = period.choose(
            zone, now, month=request.month, last=request.last, start=request.start, end=request.end
        )
        bill = await _from_store(request, tally, terms._replace(period=chosen), now, progress)
    if not (bill.coverage.complete or request.allow_gaps):
        raise CoverageError(bill)
    return bill


async def _from_store(
    request: Request, tally: Tally, terms: Terms, now: int, progress: prometheus.Progress
) -> Bill:
    server, path, matchers = request.prometheus, request.archive, request.matchers
    daily = terms.daily or request.format == "html" or bool(path)  # the page has a chart of days
    audit = Audit(terms.period)
    async with Prometheus(server) if server else contextlib.nullcontext() as client:
        store = Store(client, matchers) if client else None
        parts: AsyncIterator[Slice]
        if path:
            archive = Archive(path, terms.period, matchers)
            parts = history.read(archive, store, terms.period, now, progress)
        else:
            assert store
            meters: list[MeterName] = ["card", "tenant"]
            meters += ["container"] if tally.needs_containers else []
            edges = terms.period.edges(daily=daily, dates=terms.rates.dates if terms.rates else ())
            parts = prometheus.read(store, edges, meters, progress)
        async for part in parts:
            tally.add(part)
            audit.add(part)
    names = [server.name if server else "", path.name if path else ""]
    source = " and ".join(filter(None, names)) + (f" {{{','.join(matchers)}}}" if matchers else "")
    return draw_up(tally, terms, audit.result(), source, has_days=daily)


async def _from_agent(connection: Connection, tally: Tally, terms: Terms, now: int) -> Bill:
    """Bills the whole life of one agent's counters, which becomes the period."""
    async with HttpClient(connection) as client:
        part = await agent.read(client, now)
    life = Period(part.start, part.end, terms.period.zone)
    dates = terms.rates.dates if terms.rates else ()
    if any(life.start < life.midnight(date) < life.end for date in dates):
        part = replace(part, notes=(_UNDATED,))
    audit = Audit(life)
    tally.add(part)
    audit.add(part)
    return draw_up(tally, terms._replace(period=life), audit.result(), client.name, has_days=False)
