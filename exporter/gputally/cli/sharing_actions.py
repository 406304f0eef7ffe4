"""What `gputally sharing` does with its flags."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from gputally.cli.agent_options import Target as AgentFlags
from gputally.cli.views.sharing import Page, manifest_text
from gputally.files import InputError
from gputally.model.text import as_text
from gputally.reconfigure import ControlError
from gputally.reconfigure.apply.journal import Timing
from gputally.reconfigure.apply.rights import missing_rights
from gputally.reconfigure.apply.rollout import Rollout
from gputally.reconfigure.cluster import Cluster, Survey
from gputally.reconfigure.components import Overrides
from gputally.reconfigure.kube import Api
from gputally.reconfigure.plan import manifests
from gputally.reconfigure.plan.planning import NO_PLUGIN, plan_nodes, plan_wishes, select
from gputally.reconfigure.plan.plans import Plan
from gputally.reconfigure.status import status_of
from gputally.reconfigure.target import Target, Wish, load_wishes
from gputally.sources.agents import TIMEOUT_SECONDS
from gputally.sources.kubernetes.credentials import client_settings

Flags = dict[str, Any]


def run(action: str, flags: Flags) -> int:
    """The exit status."""
    if flags["nodes"] and flags["selector"]:
        raise InputError("give node names or --selector, not both")
    try:
        return _ACTIONS[action](flags)
    except ControlError as error:
        _complain(str(error))
        return 1


def _survey(flags: Flags) -> Survey:
    """Without the flags about agents, as for `suggest`, none is asked."""
    direct, kubeconfig, context = flags.get("agent"), flags["kubeconfig"], flags["context"]
    agents = AgentFlags(
        namespace=None,
        all_namespaces=True,
        kubeconfig=None if direct else kubeconfig,
        context=None if direct else context,
        agent_namespace=flags.get("agent_namespace"),
        agent=direct,
        agent_ca=None,
        agent_cert=None,
        agent_key=None,
        request_timeout=TIMEOUT_SECONDS,
    )
    overrides = Overrides(
        flags["component_namespace"],
        flags["plugin_configmap"],
        flags["mig_configmap"],
        flags["hami_configmap"],
    )
    reader = None if flags.get("no_agent", True) else agents.reader
    return Survey(Cluster(Api(client_settings(kubeconfig, context)), reader, overrides))


def _wishes(flags: Flags) -> Sequence[Wish]:
    given = {key: flags[key] for key in Target.__struct_fields__ if flags[key] is not None}
    if flags["filename"]:
        if any(given.values()) or flags["nodes"] or flags["selector"]:
            raise InputError("-f names the nodes and their modes; leave out the other flags")
        return load_wishes(flags["filename"])
    if not flags["mode"]:
        raise InputError("say what to change to: give --mode, or -f FILE")
    _check_nodes_given(flags)
    Target(**given).checked()
    named = [Wish(**given, name=each) for each in flags["nodes"]]
    return named or [Wish(**given, selector=flags["selector"])]


def _check_nodes_given(flags: Flags) -> None:
    if not (flags["selector"].strip() or (flags["nodes"] and all(flags["nodes"]))):
        raise InputError("say which nodes: give their names, or --selector")


def _status(flags: Flags) -> int:
    survey, page = _survey(flags), Page()
    nodes = select(survey.cluster, flags["nodes"], flags["selector"])
    statuses = [status_of(survey, each) for each in survey.views(nodes)]
    if flags["output"] == "json":
        page.terminal.print_json({"version": 1, "nodes": statuses})
    else:
        page.statuses(statuses)
    return 0


def _plan(flags: Flags) -> int:
    wishes, survey = _wishes(flags), _survey(flags)
    plans, as_yaml = plan_wishes(survey, wishes), flags["output"] == "yaml"
    revisions = manifests.revisions(survey, plans)
    Page(stderr=as_yaml).plans(plans, [] if as_yaml else revisions)
    if _report_refusals(plans):
        return 1
    if as_yaml:
        click.echo(manifest_text(revisions).encode(), nl=False)
    elif any(each.wirings for each in plans) and not flags["allow_cluster_wide"]:
        click.echo("\nTo apply this, add --allow-cluster-wide.")
    return 0


def _report_refusals(plans: list[Plan]) -> bool:
    for each in plans:
        if each.refusal:
            _complain(f"{each.name}: {each.refusal}")
    return any(each.refusal for each in plans)


def _complain(message: str) -> None:
    click.echo(f"Error: {as_text(message, 2000)}", err=True)


def _apply(flags: Flags) -> int:
    wishes, survey = _wishes(flags), _survey(flags)
    return _carry_out(survey, plan_wishes(survey, wishes), flags)


def _rollback(flags: Flags) -> int:
    _check_nodes_given(flags)
    survey = _survey(flags)
    nodes = select(survey.cluster, flags["nodes"], flags["selector"])
    plans = plan_nodes(survey, [(each, None) for each in nodes])
    if flags["selector"]:  # a failed rollout leaves some of its nodes untouched
        plans = [each for each in plans if each.progress] or plans
    return _carry_out(survey, plans, flags)


def _carry_out(survey: Survey, plans: list[Plan], flags: Flags) -> int:
    page = Page()
    page.plans(plans, manifests.revisions(survey, plans))
    if _report_refusals(plans):
        return 1
    if not (work := [each for each in plans if each.has_work]):
        return 0
    _check_allowed(survey, work, flags)
    if not flags["yes"] and not _confirm(work, survey.cluster.api.url, flags["evict"]):
        raise ControlError("not confirmed, so nothing was changed; answer y, or pass --yes")
    timing = Timing(flags["poll"], flags["timeout"], flags["drain_timeout"])
    rollout = Rollout(
        survey.cluster, page.progress, timing, flags["evict"], flags["max_unavailable"]
    )
    click.echo()
    with _stopping_on_signals(rollout.stop):
        results = rollout.run(work)
    page.results(results)
    return int(any(each.verdict != "done" for each in results))


def _check_allowed(survey: Survey, plans: list[Plan], flags: Flags) -> None:
    if any(each.assumed for plan in plans if plan.change for each in plan.view.known):
        raise ControlError(f"{NO_PLUGIN}; install one, or check --component-namespace")
    if any(each.wirings for each in plans) and not flags["allow_cluster_wide"]:
        raise ControlError("this changes ClusterPolicy for every node; add --allow-cluster-wide")
    if missing := missing_rights(survey, plans, flags["evict"]):
        raise ControlError(
            f"you may not {', '.join(map(str, missing))}, so nothing was changed; "
            "ask for the ClusterRole gputally-sharing"
        )


def _confirm(plans: list[Plan], server: str, evict: bool) -> bool:
    nodes = plans[0].name if len(plans) == 1 else f"{len(plans)} nodes"
    pods = "GPU pods will be evicted" if evict else "This waits for GPU pods to end"
    click.echo(f"\n{pods}.\nCordon and change {nodes} of {server}? [y/N] ", nl=False)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@contextlib.contextmanager
def _stopping_on_signals(stop: threading.Event) -> Iterator[None]:
    """Each run then records where it stopped, and lets go of its node."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    earlier = {
        each: signal.signal(each, lambda *_: stop.set())
        for each in numbers
        if signal.getsignal(each) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _suggest(flags: Flags) -> int:
    from gputally.cli import sharing_suggest

    return sharing_suggest.run(_survey(flags), flags)


_ACTIONS: dict[str, Callable[[Flags], int]] = {
    "status": _status,
    "plan": _plan,
    "apply": _apply,
    "rollback": _rollback,
    "suggest": _suggest,
}
