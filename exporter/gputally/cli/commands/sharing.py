from typing import Any

import click

from gputally.cli.params import Decorator, Duration, Url, together
from gputally.cli.prometheus_options import PATH, prometheus_options
from gputally.reconfigure.target import HAMI_MODES, MODES, STRATEGIES

_EXAMPLES = """\b
Examples:
  gputally sharing plan gpu-1 --mode mps --replicas 4
  gputally sharing apply gpu-1 --mode mig \\
    --layout 0=7x1g.10gb --layout 1=2x2g.20gb,1x3g.40gb
  gputally sharing suggest --prometheus URL --output-file sharing.yaml
  gputally sharing apply -f sharing.yaml --evict

The exit status is 1 for a change that is refused or fails, and 2 for bad input.
"""


def _output(*formats: str) -> Decorator:
    choice = click.Choice(formats, case_sensitive=False)
    return click.option("-o", "--output", type=choice, default=formats[0], show_default=True)


_nodes = together(
    click.argument("nodes", nargs=-1),
    click.option("-l", "--selector", default="", metavar="KEY=VALUE", help="GPU nodes by label."),
)
_target = together(
    click.option("--mode", type=click.Choice(MODES, case_sensitive=False), help="To change to."),
    click.option("--replicas", type=int, help="Pods to each card or MIG instance."),
    click.option("--rename", is_flag=True, help="Offer replicas under names ending in .shared."),
    click.option("--mig-config", default="", metavar="NAME", help="Such as all-balanced."),
    click.option(
        "--layout",
        multiple=True,
        metavar="CARDS=INSTANCES",
        help="Such as 0=7x1g.10gb or all=2x3g.40gb. Cards that are not named are left whole.",
    ),
    click.option(
        "--mig-strategy",
        type=click.Choice(STRATEGIES),
        help="For this node, if the plugin has none for all.  [default: one that works]",
    ),
    click.option("--split-count", type=int, help="HAMi: pods to each card."),
    click.option("--memory-scaling", type=float, help="HAMi: above 1 oversubscribes memory."),
    click.option("--hami-mode", type=click.Choice(HAMI_MODES), help="HAMi.  [default: as it is]"),
    click.option("-f", "--filename", type=PATH, help="The same for many nodes, from a file."),
    click.option(
        "--allow-cluster-wide",
        is_flag=True,
        help="Let apply point ClusterPolicy at a ConfigMap, which restarts a pod on every node.",
    ),
)
_run = together(
    click.option("-y", "--yes", is_flag=True, help="Do not ask."),
    click.option("--evict", is_flag=True, help="Evict GPU pods, within their disruption budgets."),
    click.option(
        "--max-unavailable",
        type=click.IntRange(1, 50),
        default=1,
        show_default=True,
        help="Nodes to change at once.",
    ),
    click.option(
        "--drain-timeout",
        type=Duration(),
        default="1h",
        show_default=True,
        help="How long to wait for a node's GPU pods to end.",
    ),
    click.option(
        "--timeout",
        type=Duration(),
        default="10m",
        show_default=True,
        help="How long to wait for each step, before rolling back.",
    ),
    click.option(
        "--poll",
        type=Duration("10ms", "10s"),
        default="2s",
        show_default=True,
        help="How often to look.",
    ),
)
_cluster = together(
    click.option("--kubeconfig", type=PATH, help="Instead of $KUBECONFIG or ~/.kube/config."),
    click.option("--context", help="The kubeconfig's context, instead of its current one."),
    click.option(
        "--component-namespace",
        multiple=True,
        metavar="NAME",
        help="Seek NVIDIA's, HAMi's and Volcano's DaemonSets only there.",
    ),
    click.option("--plugin-configmap", default="", metavar="NAME", help="The NVIDIA plugin's."),
    click.option("--mig-configmap", default="", metavar="NAME", help="mig-manager's."),
    click.option("--hami-configmap", default="", metavar="NAME", help="HAMi's or Volcano's."),
)
_agents = together(
    click.option("--agent-namespace", envvar="GPUTALLY_AGENT_NAMESPACE", help="Where agents run."),
    click.option("--agent", type=Url(), help="Read this one agent directly."),
    click.option("--no-agent", is_flag=True, help="Work from node labels and pod specs alone."),
)


@click.group("sharing", epilog=_EXAMPLES)
def command() -> None:
    """Change how nodes share their GPUs, safely."""


def _dispatch(name: str, flags: dict[str, Any]) -> None:
    from gputally.cli import sharing_actions

    click.get_current_context().exit(sharing_actions.run(name, flags))


@command.command()
@together(_nodes, _output("text", "json"), _cluster, _agents)
def status(**flags: Any) -> None:
    """Show what is configured and what is in effect."""
    _dispatch("status", flags)


@command.command()
@together(_nodes, _target, _output("text", "yaml"), _cluster, _agents)
def plan(**flags: Any) -> None:
    """Show what a change would do and what is in its way. Writes nothing."""
    _dispatch("plan", flags)


@command.command()
@together(_nodes, _target, _run, _cluster, _agents)
def apply(**flags: Any) -> None:
    """Drain, change and verify nodes. A failure is rolled back."""
    _dispatch("apply", flags)


@command.command()
@together(_nodes, _run, _cluster, _agents)
def rollback(**flags: Any) -> None:
    """Restore what was there before the last apply."""
    _dispatch("rollback", flags)


@command.command()
@_nodes
@click.option("--prometheus", type=Url(), required=True, help="Or Thanos or Mimir.")
@click.option("--series", default="", metavar="MATCHERS", help="Such as 'cluster=\"eu-1\"'.")
@click.option(
    "--last",
    type=Duration("10m", "13w"),
    default="7d",
    show_default=True,
    help="The time in which to seek each workload's peaks.",
)
@click.option(
    "--min-history",
    type=Duration("1m", "13w"),
    default="24h",
    show_default=True,
    help="A workload that was seen at work for less keeps its size.",
)
@click.option(
    "--headroom",
    type=click.IntRange(0, 1000),
    default=20,
    show_default=True,
    metavar="PERCENT",
    help="Above peak memory and compute.",
)
@click.option("--price", metavar="NUMBER", help="Of one GPU-hour.")
@click.option("--currency", default="USD", show_default=True, metavar="CODE", help="Of --price.")
@click.option("--rates", type=PATH, help="Prices by model, as for gputally report.")
@click.option("--output-file", type=PATH, help="Write a file for apply -f.")
@together(_output("text", "json"), _cluster)
@prometheus_options
def suggest(**flags: Any) -> None:
    """Propose sizes for workloads, and layouts that free cards."""
    _dispatch("suggest", flags)
