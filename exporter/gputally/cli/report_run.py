"""What `gputally report` does with its flags."""

import asyncio
import contextlib
import gc
import os
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from gputally.chargeback import period, prometheus, rates, report
from gputally.chargeback.bill import REMAINDERS, Basis, Bill, Terms
from gputally.chargeback.coverage import REQUIRED
from gputally.chargeback.formats import csv, focus, html, json, words
from gputally.chargeback.tally import DIMENSIONS, Tally
from gputally.cli.output import write_whole
from gputally.cli.prometheus_options import endpoint
from gputally.cli.views import bill as bill_view
from gputally.clients.prometheus import parse_selector
from gputally.files import InputError


@dataclass(frozen=True)
class Flags:
    prometheus: str | None
    agent: str | None
    archive: Path | None
    selector: str
    month: str | None
    last: float | None
    start: str | None
    end: str | None
    timezone: str
    by: tuple[str, ...]
    step: str | None
    price: str | None
    currency: str | None
    rates: Path | None
    basis: Basis
    share_out: tuple[str, ...]
    allow_gaps: bool
    output: str
    output_file: Path | None
    issuer: str
    connection: Mapping[str, Any]  # the flags of prometheus_options

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        own = {name: value for name, value in given.items() if name in cls.__annotations__}
        return cls(**own, connection=given)


def run(flags: Flags) -> int:
    """The exit status: 1 if coverage is too low."""
    _check(flags)
    gc.set_threshold(100_000)  # a large report makes millions of objects, and next to no cycles
    with _progress_bar() as progress:
        bill = asyncio.run(_draw_up(flags, progress))
    if not (bill.coverage.complete or flags.allow_gaps):
        click.echo("\n".join(_shortfall(bill)), err=True)
        return 1
    text = _render(bill, flags)
    if flags.output_file:
        write_whole(flags.output_file, text)
    else:
        click.echo(text.encode(), nl=False)
    if flags.output_file or flags.output in ("csv", "focus"):
        click.echo("\n".join([words.coverage(bill), *bill_view.remarks(bill)]), err=True)
    return 0


def _check(flags: Flags) -> None:
    dated = (flags.month, flags.last, flags.start, flags.end, flags.step)
    target = flags.output_file
    inputs = [each.resolve() for each in (flags.archive, flags.rates) if each]
    mistakes = {
        "give --prometheus URL, --archive PATH or --agent URL": not (
            flags.prometheus or flags.archive or flags.agent
        ),
        "--agent gives all that one agent has counted; for a period, --step, --selector or "
        "--archive use --prometheus instead": flags.agent
        and (any(dated) or flags.selector or flags.archive or flags.prometheus),
        "--currency goes with --price; a rates file names its own": flags.currency
        and flags.price is None,
        "FOCUS is a format for costs; add --price or --rates": flags.output == "focus"
        and not (flags.price or flags.rates),
        "FOCUS keeps unallocated capacity in rows of its own; leave out --share-out": flags.output
        == "focus"
        and flags.share_out,
        f"--archive: there is no {flags.archive}; add --prometheus URL to fill it": flags.archive
        and not (flags.prometheus or flags.archive.exists()),
        f"--output-file: the directory of {target} does not exist": target
        and not target.parent.is_dir(),
        f"--output-file would overwrite {target}": target and target.resolve() in inputs,
    }
    for message, made in mistakes.items():
        if made:
            raise InputError(message)


async def _draw_up(flags: Flags, progress: prometheus.Progress) -> Bill:
    now, zone = round(time.time() * 1000), period.find_zone(flags.timezone)
    tally = Tally(_choices("--by", flags.by, DIMENSIONS), keep_nodes=flags.output == "focus")
    shared = _choices("--share-out", flags.share_out, (*REMAINDERS, "all"))
    prices = rates.from_flags(flags.price, flags.currency or "USD", flags.rates)
    terms = Terms(
        period.Period(now, now, zone),
        flags.basis,
        prices,
        daily=bool(flags.step),
        share_out=REMAINDERS if "all" in shared else shared,
    )
    if flags.agent:
        return await report.from_agent(tally, terms, now, endpoint(flags.agent, flags.connection))
    chosen = period.choose(
        zone, now, month=flags.month, last=flags.last, start=flags.start, end=flags.end
    )
    return await report.from_store(
        tally,
        terms._replace(period=chosen),
        now,
        endpoint=endpoint(flags.prometheus, flags.connection) if flags.prometheus else None,
        archive=flags.archive,
        matchers=parse_selector(flags.selector),
        with_days=flags.output == "html",
        progress=progress,
    )


def _choices(flag: str, given: tuple[str, ...], known: tuple[str, ...]) -> list[str]:
    names = [name.strip().lower() for each in given for name in each.split(",")]
    for name in names:
        if name not in known:
            raise InputError(f"{flag}: {name!r} is not one of {', '.join(known)}")
    return names


@contextlib.contextmanager
def _progress_bar() -> Iterator[prometheus.Progress]:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Reading nodes", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _shortfall(bill: Bill) -> list[str]:
    if not bill.coverage.nodes:
        return [
            f"Error: {bill.source} has no gputally counters from {words.period(bill)}; "
            "check the period, --selector and the store's retention"
        ]
    return [
        f"Error: coverage is below {REQUIRED:.0%}; --allow-gaps reports what there is.",
        words.coverage(bill),
        *bill_view.remarks(bill),
    ]


def _render(bill: Bill, flags: Flags) -> str:
    if flags.output == "table":
        colour = sys.stdout.isatty() and not flags.output_file and "NO_COLOR" not in os.environ
        return bill_view.render(bill, colour=colour)
    if flags.output == "focus":
        return focus.render(bill, flags.issuer)
    return {"json": json.render, "csv": csv.render, "html": html.render}[flags.output](bill)
