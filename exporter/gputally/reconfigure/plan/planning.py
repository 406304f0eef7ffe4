"""Choosing the nodes, and making a plan for each."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from gputally.files import InputError
from gputally.model.text import as_text
from gputally.reconfigure import ControlError, mig_config
from gputally.reconfigure.change import Change, progress_of
from gputally.reconfigure.cluster import Cluster, NodeView, Survey, has_gpus
from gputally.reconfigure.components import TITLES
from gputally.reconfigure.geometry import is_sliced
from gputally.reconfigure.kube import ApiError
from gputally.reconfigure.objects import Node
from gputally.reconfigure.outcome import Outcome, in_effect, mismatches
from gputally.reconfigure.plan.blockers import blockers, stranded
from gputally.reconfigure.plan.nvidia import NvidiaPlanner
from gputally.reconfigure.plan.plans import Plan
from gputally.reconfigure.plan.steps import check_defined, present_value
from gputally.reconfigure.plan.vgpu import vgpu_steps
from gputally.reconfigure.setups import NvidiaSetup, VgpuSetup, setup_of
from gputally.reconfigure.target import Target, Wish
from gputally.sharing.reconfiguration import MIG_STATE_LABEL

NO_PLUGIN = "no DaemonSet of NVIDIA's, HAMi's or Volcano's device plugin was found"
_UPGRADE_STATE = "nvidia.com/gpu-driver-upgrade-state"
_TO_HAMI = (
    "it is under NVIDIA's device plugin, and moving it to HAMi's or Volcano's is left to you: "
    "(1) apply mode exclusive; (2) drain it; (3) set its labels "
    "nvidia.com/gpu.deploy.device-plugin and nvidia.com/gpu.deploy.mig-manager to false; "
    "(4) give it the label that the other plugin selects, gpu=on for HAMi; "
    "(5) uncordon it, and apply mode hami"
)
_FROM_HAMI = (
    "it is under {}, and moving it to NVIDIA's is left to you: (1) apply mode hami with hami-core; "
    "(2) drain it; (3) remove the label that its plugin selects, gpu=on for HAMi, and that "
    "plugin's node annotations; (4) label it nvidia.com/gpu.deploy.device-plugin=true; "
    "(5) uncordon it, and apply this mode"
)


def select(cluster: Cluster, names: Iterable[str], selector: str) -> list[Node]:
    """The named nodes, or the GPU nodes that match."""
    if nodes := [cluster.node(each) for each in dict.fromkeys(names)]:
        return nodes
    nodes = list(filter(has_gpus, cluster.nodes(selector)))
    if selector and not nodes:
        raise InputError(f"no GPU node matches {selector!r}; see kubectl get nodes --show-labels")
    return nodes


def plan_wishes(survey: Survey, wishes: Sequence[Wish]) -> list[Plan]:
    nodes: dict[str, Node] = {}
    targets: dict[str, Target] = {}
    for wish in wishes:
        for node in select(survey.cluster, wish.name.split(), wish.selector):
            nodes[node.name] = node
            if targets.setdefault(node.name, wish.target) != wish.target:
                raise InputError(f"two entries ask different things of {node.name}; keep one")
    return plan_nodes(survey, [(nodes[name], target) for name, target in targets.items()])


def plan_nodes(survey: Survey, asked: Sequence[tuple[Node, Target | None]]) -> list[Plan]:
    """A target of None asks for a rollback."""
    views = survey.views([node for node, _ in asked])
    plans = [Plan(view, target) for view, (_, target) in zip(views, asked, strict=True)]
    for plan in plans:
        with _noting_refusal(plan):
            _fill(survey, plan)
    changing = {each.name for each in plans if each.change}
    for plan in plans:
        if plan.change and plan.after:
            change = plan.change
            plan.blockers = blockers(plan.view, change.original[0], change.needs_idle_cards)
            others = (each for each in survey.nodes if each.name not in changing)
            plan.stranded = stranded(plan.view, plan.after, survey.pending, others)
    return plans


@contextlib.contextmanager
def _noting_refusal(plan: Plan) -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except ControlError as error:
        plan.refusal, plan.change, plan.edits, plan.wirings = str(error), None, [], []
        plan.notes.clear()


def _fill(survey: Survey, plan: Plan) -> None:
    view = plan.view
    plan.progress = progress = progress_of(view.node)
    plan.before = in_effect(view)
    if progress and progress.is_open:
        whose = f"{as_text(progress.holder)} has" if progress.holder else "an interrupted run left"
        plan.notes.append(f"{whose} it {progress.phase}; only a run that has died is taken over")
    if plan.target is None:
        _plan_rollback(survey, plan)
    elif progress and plan.resumes:
        if progress.change.target != plan.target:
            raise ControlError(
                f"its change to {as_text(progress.change.wanted.summary)} is unfinished; "
                "run that apply again, or gputally sharing rollback"
            )
        plan.change = progress.change
    else:
        _plan_change(setup_of(survey, view), plan.target, plan)
    if plan.change:
        plan.after = plan.change.original[-1] if plan.undoes else plan.change.wanted
        if not plan.resumes:
            _check_at_rest(view)
        if not view.cards:
            plan.notes.append(
                f"no agent is heard ({view.agent_problem}), so this plan rests on node labels "
                "and pod specs: host processes and the real instances are not seen"
            )
        if view.plugin.assumed:
            plan.notes.append(f"{NO_PLUGIN}, so a default install is assumed; apply needs one")


def _plan_change(setup: NvidiaSetup | VgpuSetup, target: Target, plan: Plan) -> None:
    view = setup.view
    if isinstance(setup, NvidiaSetup):
        if target.mode == "hami":
            raise ControlError(_TO_HAMI)
        _check_manager_idle(view)
        wanted, steps = NvidiaPlanner(setup, target, plan).steps()
    else:
        if target.mode != "hami":
            raise ControlError(_FROM_HAMI.format(TITLES[view.plugin.role]))
        wanted, steps = vgpu_steps(setup, target, plan)
    plan.after = wanted
    if not steps:
        return
    original = _originals(setup)
    resets = any(each.is_mps or each.hami_mode == "mig" for each in (wanted, *original))
    resets |= any(each.kind == "mig" for each in steps)
    resets |= bool(wanted.hami_mode) and is_sliced(view.real_layouts or ())
    plan.change = Change(target, tuple(steps), wanted, original, resets, view.has_agent)


def _originals(setup: NvidiaSetup | VgpuSetup) -> tuple[Outcome, ...]:
    found = in_effect(setup.view)
    try:
        configured = setup.configured()
    except ApiError:
        raise
    except ControlError:
        return (found,)
    return (found, configured) if mismatches(configured, setup.view) else (configured,)


def _plan_rollback(survey: Survey, plan: Plan) -> None:
    progress = plan.progress
    if progress and progress.phase == "draining":
        if not progress.to_roll_back:
            plan.notes.append("that run had changed nothing, so only its cordon is taken back")
            return
        progress = progress.previous
    if not progress:
        raise ControlError("gputally has recorded no change to it, so there is nothing to restore")
    if progress.phase == "rolled-back":
        plan.notes.append("it is as it was before the last apply")
        return
    for step in progress.change.steps[: progress.begun]:
        if progress.phase == "applied" and present_value(survey, plan.view, step) != step.after:
            raise ControlError("it was changed by hand after the last apply; apply a mode instead")
        check_defined(survey, step.reversed())
    plan.change = progress.change
    if progress.phase == "applied":
        _check_manager_idle(plan.view)


def _check_manager_idle(view: NodeView) -> None:
    state = view.node.label(MIG_STATE_LABEL)
    if state in mig_config.BUSY_STATES:
        raise ControlError(
            f"mig-manager is {state} there; wait for it or, if it is stuck, "
            "remove what holds the cards and delete its pod"
        )


def _check_at_rest(view: NodeView) -> None:
    node = view.node
    if node.status.is_down:
        raise ControlError("it is not Ready; bring it back first")
    paused = any("paused-for-driver-upgrade" in each for each in node.metadata.labels.values())
    if paused or node.label(_UPGRADE_STATE) not in ("", "upgrade-done"):
        state = node.label(_UPGRADE_STATE) or "paused-for-driver-upgrade"
        raise ControlError(f"a driver upgrade is not done there ({state}); let it finish")
