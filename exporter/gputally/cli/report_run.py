"""What `gputally report` does with its flags."""

import asyncio
import contextlib
import gc
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from gputally.chargeback import prometheus, rates, report
from gputally.chargeback.bill import Bill
from gputally.chargeback.formats import csv, focus, html, json, words
from gputally.chargeback.request import Request
from gputally.cli.output import check_output_file, write_whole
from gputally.cli.prometheus_options import connection
from gputally.cli.views import bill as bill_view
from gputally.clients.prometheus import parse_selector
from gputally.errors import InputError

_AS_GIVEN = ("archive", "month", "last", "start", "end", "timezone", "basis", "allow_gaps")


def run(flags: Mapping[str, Any]) -> int:
    """Writes the report, and returns the exit status: 1 if coverage is too low."""
    request, target = _request(flags), flags["output_file"]
    if target:
        check_output_file(target, inputs=[flags["archive"], flags["rates"]])
    gc.set_threshold(100_000)  # a large report makes millions of objects, and next to no cycles
    try:
        with _progress_bar() as progress:
            bill = asyncio.run(report.assemble(request, progress))
    except report.CoverageError as error:
        details = f".\n{_coverage(error.bill)}" if error.bill.coverage.nodes else ""
        click.echo(f"Error: {error}{details}", err=True)
        return 1
    text = _render(bill, flags)
    if target:
        write_whole(target, text)
    else:
        click.echo(text.encode(), nl=False)
    if target or request.format in ("csv", "focus"):
        click.echo(_coverage(bill), err=True)
    return 0


def _request(flags: Mapping[str, Any]) -> Request:
    if flags["currency"] and flags["price"] is None:
        raise InputError("--currency goes with --price", "a rates file names its own")
    return Request(
        prometheus=flags["prometheus"] and connection(flags["prometheus"], flags),
        agent=flags["agent"] and connection(flags["agent"], flags),
        matchers=parse_selector(flags["selector"]),
        by=_listed(flags["by"]),
        daily=bool(flags["step"]),
        rates=rates.from_flags(flags["price"], flags["currency"] or "USD", flags["rates"]),
        share_out=_listed(flags["share_out"]),
        format=flags["output"],
        **{name: flags[name] for name in _AS_GIVEN},
    )


def _listed(values: Sequence[str]) -> list[str]:
    """The names in a flag that may be repeated, and may hold commas."""
    return [name.strip().lower() for value in values for name in value.split(",")]


@contextlib.contextmanager
def _progress_bar() -> Iterator[prometheus.Progress]:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Reading nodes", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _coverage(bill: Bill) -> str:
    return "\n".join([words.coverage(bill), *bill_view.remarks(bill)])


def _render(bill: Bill, flags: Mapping[str, Any]) -> str:
    if flags["output"] == "table":
        colour = sys.stdout.isatty() and not flags["output_file"] and "NO_COLOR" not in os.environ
        return bill_view.render(bill, colour=colour)
    if flags["output"] == "focus":
        return focus.render(bill, flags["issuer"])
    return {"json": json.render, "csv": csv.render, "html": html.render}[flags["output"]](bill)
