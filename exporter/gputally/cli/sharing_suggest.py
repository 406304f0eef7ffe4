"""What `gputally sharing suggest` does with its flags, and prints."""

import asyncio
import datetime as dt
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec
from rich.text import Text

from gputally.chargeback import money, rates
from gputally.chargeback.client import Client
from gputally.chargeback.store import Store, parse_selector
from gputally.cli.output import write_whole
from gputally.cli.prometheus_options import endpoint
from gputally.cli.views import figures
from gputally.cli.views.sharing import Page
from gputally.files import InputError
from gputally.reconfigure.cluster import Survey
from gputally.reconfigure.plan.planning import select
from gputally.reconfigure.suggest.advice import Advice, Suggestion, suggest
from gputally.reconfigure.suggest.history import History, read_history
from gputally.reconfigure.suggest.sizing import Policy
from gputally.reconfigure.target import Wish, dump_wishes

HOURS_PER_MONTH = 730


def run(survey: Survey, flags: dict[str, Any]) -> int:
    if flags["min_history"] > flags["last"]:
        raise InputError("--min-history is longer than --last; shorten it, or look further back")
    prices = rates.from_flags(flags["price"], flags["currency"], flags["rates"])
    history = _history(flags)
    views = survey.views(select(survey.cluster, flags["nodes"], flags["selector"]))
    found = suggest(survey, views, history, Policy(flags["headroom"] / 100, flags["min_history"]))
    freed = sum(each.in_use - each.needed for each in found.cards)
    amount = _monthly_worth(found, prices) if prices else None
    if flags["output_file"]:
        write_whole(flags["output_file"], dump_wishes(found.nodes))
    page = Page()
    if flags["output"] == "json":
        page.terminal.print_json(
            {"version": 1, **msgspec.to_builtins(found), "gpus_freed": freed}
            | {"money_per_month": amount, "currency": prices and prices.currency}
        )
        return 0
    page.print(
        *(_advice(page, each) for each in found.workloads),
        _nodes(page, found),
        _totals(page, found, freed, f"{amount:,} {prices.currency}" if amount and prices else ""),
        (line for each in found.notes for line in page.wrapped("Note: ", each)),
        page.wrapped("", _next_step(found, flags)),
    )
    return 0


def _history(flags: dict[str, Any]) -> History:
    store = endpoint(flags["prometheus"], flags)
    matchers = ",".join(parse_selector(flags["series"], "--series"))

    async def ask(promql: str) -> Sequence[tuple[Mapping[str, str], float]]:
        async with Client(store) as client:
            return await Store(client).instant(promql)

    history = read_history(lambda promql: asyncio.run(ask(promql)), flags["last"], matchers)
    if not history.cards:
        raise InputError(
            f"{store.name} has no present gputally figures, so there is too little history; "
            "check that it scrapes the agents, and --series"
        )
    return history


def _monthly_worth(found: Suggestion, prices: rates.Rates) -> Decimal:
    today, amounts = dt.datetime.now(dt.UTC).date(), []
    for each in (each for each in found.cards if each.in_use != each.needed):
        if (price := prices.price("per_gpu_hour", rates.Product(each.model), today)) is None:
            raise InputError(f"{prices.origin} has no price for {each.model!r}; add a rate for it")
        amounts.append(price * HOURS_PER_MONTH * (each.in_use - each.needed))
    return money.rounded_sum(amounts, money.cent_of(prices.currency))


def _advice(page: Page, advice: Advice) -> Iterator[Text]:
    pods = _count(advice.pods, "pod") + (f", {advice.pending} pending" if advice.pending else "")
    name = f"{advice.namespace}/{advice.workload.partition('/')[2]}"
    kind = advice.workload.partition("/")[0]
    yield from page.wrapped("", f"{name} ({kind}, container {advice.container}, {pods})", "bold")
    peak = (
        f"{figures.gib(advice.peak_memory_bytes)} GiB and "
        f"{figures.cards(advice.peak_compute_ratio)} of a card, in {advice.hours_seen:g} h of use"
    )
    yield from page.rows("peak", [peak if advice.hours_seen else "never seen at work"])
    same = advice.size == advice.size_now
    size = f"{advice.size}, as now" if same else f"{advice.size}, now {advice.size_now}"
    yield from page.rows("size", [f"{size} ({advice.model})"])
    yield from page.rows("ask for", (f"{name}: {n}" for name, n in advice.request.items()))
    yield from page.rows("on", [", ".join(advice.nodes)])
    yield from page.rows("note", [advice.note])


def _nodes(page: Page, found: Suggestion) -> Iterator[Text]:
    for wish in found.nodes:
        yield from page.wrapped(f"{wish.name}: ", _spell(wish))
    for name in found.emptied_nodes:
        yield from page.wrapped(f"{name}: ", "no longer needed; drain it")


def _spell(wish: Wish) -> str:
    replicas = f"with {wish.replicas} replicas" if wish.replicas else ""
    return " ".join(filter(None, (wish.mode, *wish.layout, replicas)))


def _totals(page: Page, found: Suggestion, freed: int, amount: str) -> Iterator[Text]:
    in_use = sum(each.in_use for each in found.cards)
    verb = "Frees" if freed >= 0 else "Takes another"
    worth = f", worth {amount.removeprefix('-')} a month" if amount else ""
    text = f"{verb} {_count(abs(freed), 'GPU')}{worth}: {in_use} in use now, {in_use - freed} then."
    yield from page.wrapped("", text, "bold")
    waiting = found.pending_placed + found.pending_unplaced
    placed = f", and places {found.pending_placed} of {waiting} pending" if waiting else ""
    yield from page.wrapped("", f"Restarts {_count(found.pods_restarted, 'pod')}{placed}.")


def _next_step(found: Suggestion, flags: dict[str, Any]) -> str:
    if not found.nodes:
        return ""
    if not flags["output_file"]:
        return "Add --output-file FILE to get a file for gputally sharing apply -f."
    return f"Next: gputally sharing plan -f {flags['output_file']}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
