"""What `gputally sharing` does with its flags."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import click

from gputally.cli.views.sharing import Page, manifest_text, manual_steps
from gputally.clients.agents import Agents, ClusterAgents, OneAgent
from gputally.clients.credentials import Kubeconfig
from gputally.clients.kubernetes import ApiError, connect
from gputally.errors import InputError
from gputally.model.text import as_text
from gputally.reconfigure.apply.journal import Timing
from gputally.reconfigure.apply.rollout import Options, prepare_rollout
from gputally.reconfigure.cluster import ROLE, ClusterClient, NodeSelection
from gputally.reconfigure.components import Overrides
from gputally.reconfigure.errors import ChangeError
from gputally.reconfigure.plan import manifests
from gputally.reconfigure.plan.plans import ManualWiring, Plan
from gputally.reconfigure.plan.proposal import Proposal, propose_change, propose_rollback
from gputally.reconfigure.status import read_statuses
from gputally.reconfigure.target import NodeTarget, Target, load_targets

Flags = dict[str, Any]


class _Session(NamedTuple):
    """An open connection. Its loop runs only inside `runner.run`, so a prompt can take Ctrl-C."""

    runner: asyncio.Runner
    cluster: ClusterClient


def run(action: str, flags: Flags) -> int:
    """Runs a subcommand, and returns its exit status."""
    if flags["nodes"] and flags["selector"]:
        raise InputError("give node names or --selector, not both")
    try:
        return _ACTIONS[action](flags)
    except (ChangeError, ApiError) as error:
        _complain(str(error))
        return 1


@contextlib.contextmanager
def _connected(flags: Flags) -> Iterator[_Session]:
    stack = contextlib.AsyncExitStack()
    with asyncio.Runner() as runner:
        try:
            yield _Session(runner, runner.run(_connect(stack, flags)))
        finally:
            runner.run(stack.aclose())


async def _connect(stack: contextlib.AsyncExitStack, flags: Flags) -> ClusterClient:
    credentials = Kubeconfig(flags["kubeconfig"], flags["context"]).endpoint
    api = await stack.enter_async_context(connect(credentials, role=ROLE, retry=True))
    agents: Agents | None = None
    if not flags.get("no_agent", True):  # suggest has no such flag, and asks none
        agents = ClusterAgents(api, flags["agent_namespace"])
        if flags["agent"]:
            agents = await stack.enter_async_context(OneAgent(flags["agent"]))
    overrides = Overrides(
        flags["component_namespace"],
        flags["plugin_configmap"],
        flags["mig_configmap"],
        flags["hami_configmap"],
    )
    return ClusterClient(api, agents, overrides)


def _selection(flags: Flags) -> NodeSelection:
    return NodeSelection(flags["nodes"], flags["selector"])


def _targets(flags: Flags) -> Sequence[NodeTarget]:
    given = {key: flags[key] for key in Target.__struct_fields__ if flags[key] is not None}
    if flags["filename"]:
        if any(given.values()) or flags["nodes"] or flags["selector"]:
            raise InputError("-f names the nodes and their modes", "leave out the other flags")
        return load_targets(flags["filename"])
    if not flags["mode"]:
        raise InputError("say what to change to: give --mode, or -f FILE")
    _check_nodes_given(flags)
    Target(**given).checked()
    named = [NodeTarget(**given, name=name) for name in flags["nodes"]]
    return named or [NodeTarget(**given, selector=flags["selector"])]


def _check_nodes_given(flags: Flags) -> None:
    if not (flags["selector"].strip() or (flags["nodes"] and all(flags["nodes"]))):
        raise InputError("say which nodes: give their names, or --selector")


def _status(flags: Flags) -> int:
    with _connected(flags) as (runner, cluster):
        statuses = runner.run(read_statuses(cluster, _selection(flags)))
    if flags["output"] == "json":
        Page().terminal.print_json({"version": 1, "nodes": statuses})
    else:
        Page().statuses(statuses)
    return 0


def _plan(flags: Flags) -> int:
    targets = _targets(flags)
    with _connected(flags) as (runner, cluster):
        proposal = runner.run(propose_change(cluster, targets))
    if flags["output"] == "yaml":
        Page(stderr=True).plans(proposal.plans, [])
        if _report_refusals(proposal.plans):
            return 1
        text = manifest_text(manifests.revisions(*proposal), _manual_wirings(proposal.plans))
        click.echo(text.encode(), nl=False)
    elif not _show(proposal):
        return 1
    elif proposal.is_cluster_wide and not flags["allow_cluster_wide"]:
        click.echo("\nTo apply this, add --allow-cluster-wide.")
    return 0


def _show(proposal: Proposal) -> bool:
    """Prints the plans, and returns whether they can be applied as they are."""
    Page().plans(proposal.plans, manifests.revisions(*proposal))
    manual = _manual_wirings(proposal.plans)
    for wiring in manual:
        click.echo("\n".join(manual_steps(wiring)), err=True)
    return not _report_refusals(proposal.plans) and not manual


def _manual_wirings(plans: list[Plan]) -> list[ManualWiring]:
    wirings = (plan.manual_wiring for plan in plans if plan.manual_wiring)
    return list({wiring.component.daemon_set.ref: wiring for wiring in wirings}.values())


def _report_refusals(plans: list[Plan]) -> bool:
    for plan in plans:
        if plan.refusal:
            _complain(f"{plan.name}: {plan.refusal}")
    return any(plan.refusal for plan in plans)


def _complain(message: str) -> None:
    click.echo(f"Error: {as_text(message, 2000)}", err=True)


def _apply(flags: Flags) -> int:
    targets = _targets(flags)
    with _connected(flags) as session:
        proposal = session.runner.run(propose_change(session.cluster, targets))
        return _carry_out(session, proposal, flags)


def _rollback(flags: Flags) -> int:
    _check_nodes_given(flags)
    with _connected(flags) as session:
        proposal = session.runner.run(propose_rollback(session.cluster, _selection(flags)))
        return _carry_out(session, proposal, flags)


def _carry_out(session: _Session, proposal: Proposal, flags: Flags) -> int:
    if not _show(proposal):
        return 1
    (runner, cluster), page = session, Page()
    options = Options(
        Timing(flags["poll"], flags["timeout"], flags["drain_timeout"]),
        flags["evict"],
        flags["max_unavailable"],
        flags.get("allow_cluster_wide", False),
    )
    rollout = runner.run(prepare_rollout(cluster, proposal, options))
    if not rollout.plans:
        return 0
    if not flags["yes"] and not _confirm(rollout.plans, cluster.api.url, flags["evict"]):
        raise ChangeError("not confirmed, so nothing was changed", "answer y, or pass --yes")
    click.echo()
    loop = runner.get_loop()
    with _on_signals(lambda: loop.call_soon_threadsafe(rollout.stop.set)):
        results = runner.run(rollout.run(page.progress))
    page.results(results)
    return int(any(result.verdict != "done" for result in results))


def _confirm(plans: list[Plan], server: str, evict: bool) -> bool:
    nodes = plans[0].name if len(plans) == 1 else f"{len(plans)} nodes"
    pods = "GPU pods will be evicted" if evict else "This waits for GPU pods to end"
    click.echo(f"\n{pods}.\nCordon and change {nodes} of {server}? [y/N] ", nl=False)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@contextlib.contextmanager
def _on_signals(stop: Callable[[], object]) -> Iterator[None]:
    earlier = {
        number: signal.signal(number, lambda *_: stop())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _suggest(flags: Flags) -> int:
    from gputally.cli import sharing_suggest

    with _connected(flags) as (runner, cluster):
        return runner.run(sharing_suggest.run(cluster, _selection(flags), flags))


_ACTIONS: dict[str, Callable[[Flags], int]] = {
    "status": _status,
    "plan": _plan,
    "apply": _apply,
    "rollback": _rollback,
    "suggest": _suggest,
}
