"""What `gputally sharing suggest` does with its flags, and prints."""

import datetime as dt
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec
from rich.text import Text

from gputally.chargeback import money, rates
from gputally.cli.output import check_output_file, write_whole
from gputally.cli.prometheus_options import connection
from gputally.cli.views import figures
from gputally.cli.views.sharing import Page
from gputally.clients.prometheus import Prometheus, parse_selector
from gputally.errors import InputError
from gputally.reconfigure.cluster import ClusterClient, NodeSelection
from gputally.reconfigure.suggest.advice import Advice, Suggestion
from gputally.reconfigure.suggest.request import SuggestionRequest, read_suggestion
from gputally.reconfigure.suggest.sizing import Policy
from gputally.reconfigure.target import NodeTarget, dump_targets


async def run(cluster: ClusterClient, nodes: NodeSelection, flags: dict[str, Any]) -> int:
    policy = Policy(flags["headroom"] / 100, flags["min_history"])
    matchers = tuple(parse_selector(flags["series"], "--series"))
    request = SuggestionRequest(nodes, flags["last"], policy, matchers)
    prices = rates.from_flags(flags["price"], flags["currency"], flags["rates"])
    if flags["output_file"]:
        check_output_file(flags["output_file"])
    async with Prometheus(connection(flags["prometheus"], flags)) as prometheus:
        found = await read_suggestion(cluster, prometheus, request)
    amount = _monthly_worth(found, prices) if prices else None
    if flags["output_file"]:
        write_whole(flags["output_file"], dump_targets(found.nodes))
    page = Page()
    if flags["output"] == "json":
        page.terminal.print_json(
            {"version": 1, **msgspec.to_builtins(found), "gpus_freed": found.gpus_freed}
            | {"money_per_month": amount, "currency": prices and prices.currency}
        )
        return 0
    page.print(
        *(_advice(page, advice) for advice in found.workloads),
        _nodes(page, found),
        _totals(page, found, f"{amount:,} {prices.currency}" if amount and prices else ""),
        (line for note in found.notes for line in page.wrapped("Note: ", note)),
        page.wrapped("", _next_step(found, flags)),
    )
    return 0


def _monthly_worth(found: Suggestion, prices: rates.Rates) -> Decimal:
    def hourly_price(model: str) -> Decimal:
        today = dt.datetime.now(dt.UTC).date()
        if (price := prices.price("per_gpu_hour", rates.Product(model), today)) is None:
            raise InputError(f"{prices.origin} has no price for {model!r}", "add a rate for it")
        return price

    return money.rounded_sum([found.monthly_worth(hourly_price)], money.cent_of(prices.currency))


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
    for target in found.nodes:
        yield from page.wrapped(f"{target.name}: ", _spell(target))
    for name in found.emptied_nodes:
        yield from page.wrapped(f"{name}: ", "no longer needed; drain it")


def _spell(target: NodeTarget) -> str:
    replicas = f"with {target.replicas} replicas" if target.replicas else ""
    return " ".join(filter(None, (target.mode, *target.layout, replicas)))


def _totals(page: Page, found: Suggestion, amount: str) -> Iterator[Text]:
    in_use, freed = sum(cards.in_use for cards in found.cards), found.gpus_freed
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
