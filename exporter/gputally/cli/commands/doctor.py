import asyncio
import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import click
from click.core import ParameterSource
from msgspec.structs import replace
from rich.text import Text

from gputally.agent.settings import Settings
from gputally.cli.node_options import node_options, settings_from
from gputally.cli.params import Url
from gputally.cli.prometheus_options import endpoint, prometheus_options
from gputally.cli.running import quieten_grpc
from gputally.cli.views.figures import some_of
from gputally.cli.views.terminal import Terminal
from gputally.clients import credentials
from gputally.doctor.findings import Finding
from gputally.model.text import as_text

_NODE_FLAGS = [field.name for field in dataclasses.fields(Settings)]
_MARKS = {"ok": ("ok", "green"), "warning": ("WARN", "yellow"), "failure": ("FAIL", "bold red")}
_NODES_NAMED = 5


@click.command("doctor")
@click.option(
    "--scope",
    type=click.Choice(["node", "cluster", "prometheus"], case_sensitive=False),
    help="Check this node, every agent of the cluster, or Prometheus alone.",
)
@click.option("-o", "--output", type=click.Choice(["text", "json"]), default="text")
@click.option("--context", help="The kubeconfig's context, for the cluster.")
@click.option(
    "-n",
    "--namespace",
    "--agent-namespace",
    "agent_namespace",
    envvar="GPUTALLY_AGENT_NAMESPACE",
    help="Where the agents run, if you may not list pods everywhere.",
)
@node_options
@click.option("--prometheus", type=Url(), help="Also check what this server scrapes.")
@click.option("--selector", default="", help="Only its series with these labels: cluster=eu-1.")
@prometheus_options
def command(scope: str | None, output: str, **flags: Any) -> None:
    """Check a node or an installation, and say how to fix it.

    In the agent's pod, or with any of the node's flags, it checks this node. Elsewhere it checks
    every agent of the kubeconfig's cluster. It exits with 1 if a check fails.
    """
    quieten_grpc()
    logging.getLogger("gputally").addHandler(logging.NullHandler())  # the findings say it all
    scope = scope or _likely_scope(flags)
    if scope == "prometheus" and not flags["prometheus"]:
        raise click.UsageError("--scope prometheus needs --prometheus URL")
    if scope != "cluster" and flags["context"]:
        raise click.UsageError("--context is for --scope cluster; drop one of them")
    findings = asyncio.run(_examine(scope, flags))
    if output == "json":
        Terminal().print_json({"version": 1, "scope": scope, "findings": findings})
    else:
        Terminal().print([*_lines(findings), Text(_summary(scope, findings))])
    if any(each.status == "failure" for each in findings):
        raise SystemExit(1)


def _likely_scope(flags: Mapping[str, Any]) -> str:
    source = click.get_current_context().get_parameter_source
    given = {name for name in _NODE_FLAGS if source(name) != ParameterSource.DEFAULT}
    if given - {"kubeconfig"}:
        return "node"
    if (
        credentials.Kubeconfig(flags["kubeconfig"], flags["context"]).exists
        or flags["agent_namespace"]
    ):
        return "cluster"
    return "prometheus" if flags["prometheus"] and not credentials.is_in_a_pod() else "node"


async def _examine(scope: str, flags: Mapping[str, Any]) -> list[Finding]:
    from gputally.clients.prometheus import parse_selector
    from gputally.doctor import cluster, node, prometheus

    # First, so that a bad flag is refused at once.
    server = flags["prometheus"] and endpoint(flags["prometheus"], flags)
    matchers = parse_selector(flags["selector"])
    findings = []
    if scope == "node":
        settings = settings_from({name: flags[name] for name in _NODE_FLAGS})
        findings = [replace(e, node=settings.node_name) for e in await node.examine(settings)]
    elif scope == "cluster":
        sign_in = credentials.Kubeconfig(flags["kubeconfig"], flags["context"]).endpoint
        findings = await cluster.examine(sign_in, flags["agent_namespace"])
    if server:
        answering = {each.node for each in findings if (each.check, each.status) == ("agent", "ok")}
        findings += await prometheus.examine(server, matchers, answering)
    return findings


def _lines(findings: list[Finding]) -> Iterator[Text]:
    """One for each distinct finding, with its nodes, so that a large cluster stays readable."""
    nodes: dict[Finding, list[str]] = defaultdict(list)
    for each in findings:
        nodes[replace(each, node="")] += [each.node] * bool(each.node)
    for finding in sorted(nodes, key=lambda each: list(_MARKS).index(each.status)):
        where, (mark, style) = some_of(nodes[finding], _NODES_NAMED), _MARKS[finding.status]
        text = f"{finding.check:<11}{where}{': ' * bool(where)}{finding.message}"
        yield Text.assemble((f"{mark:<6}", style), as_text(text, 2000))


def _summary(scope: str, findings: list[Finding]) -> str:
    counts = {status: sum(each.status == status for each in findings) for status in _MARKS}
    subject = {"node": "this node", "cluster": "the cluster", "prometheus": "Prometheus"}[scope]
    return "Checked {}: {ok} passed, {warning} warned, {failure} failed.".format(subject, **counts)
