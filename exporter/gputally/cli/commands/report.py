from typing import Any

import click

from gputally.cli.params import Duration, Url
from gputally.cli.prometheus_options import PATH, prometheus_options

_EXAMPLES = """\b
Examples:
  gputally report --agent http://localhost:10180 --price 2.50
  gputally report --prometheus http://prometheus:9090 --last 7d --by pod
  gputally report --prometheus http://prometheus:9090 --month 2026-11 \\
    --rates rates.yaml --archive gpu.db -o html --output-file 2026-11.html

The exit status is 1 if coverage is below 99%, and 2 for any other failure.
"""


@click.command("report", epilog=_EXAMPLES)
@click.option("--prometheus", type=Url(), help="Or Thanos, Mimir or VictoriaMetrics.")
@click.option("--agent", type=Url(), help="One agent's totals instead, with no period.")
@click.option("--archive", type=PATH, help="A SQLite file that keeps closed days.")
@click.option("--selector", default="", metavar="MATCHERS", help="Such as 'cluster=\"eu-1\"'.")
@click.option("--month", metavar="YYYY-MM", help="A calendar month; also `this` or `last`.")
@click.option("--last", type=Duration("1s"), help="The time up to now, such as 7d.")
@click.option("--from", "start", metavar="TIME", help="A date, an ISO 8601 time or Unix seconds.")
@click.option("--to", "end", metavar="TIME", help="The end, which is not included.  [default: now]")
@click.option(
    "--timezone", default="UTC", show_default=True, metavar="NAME", help="Where days begin."
)
@click.option(
    "--by",
    multiple=True,
    default=["namespace"],
    show_default=True,
    metavar="KEY,...",
    help="namespace, tenant, workload, pod, user, model, sharing or node.",
)
@click.option("--step", type=click.Choice(["day"]), help="Rows for each day.")
@click.option("--price", metavar="NUMBER", help="Of one GPU-hour, on any card.")
@click.option("--currency", metavar="CODE", help="Of --price.  [default: USD]")
@click.option("--rates", type=PATH, help="Prices by model, MIG profile, sharing mode and date.")
@click.option(
    "--basis",
    type=click.Choice(["charged", "allocated", "compute"]),
    default="charged",
    show_default=True,
    help="The hours that are paid for.",
)
@click.option(
    "--share-out",
    multiple=True,
    metavar="KIND,...",
    help="Add this capacity to the rows: idle, other, unknown, unattributed, waived or all.",
)
@click.option("--allow-gaps", is_flag=True, help="Report even if coverage is below 99%.")
@click.option(
    "-o",
    "--output",
    type=click.Choice(["table", "json", "csv", "focus", "html"], case_sensitive=False),
    default="table",
    show_default=True,
)
@click.option("--output-file", type=PATH, help="Written whole or not at all.")
@click.option(
    "--issuer",
    default="gputally",
    show_default=True,
    metavar="NAME",
    help="The provider and billing account in FOCUS.",
)
@prometheus_options
@click.pass_context
def command(ctx: click.Context, /, **flags: Any) -> None:
    """Bill GPU-hours and their cost to namespaces, tenants or pods."""
    from gputally.cli.report_run import run

    ctx.exit(run(flags))
