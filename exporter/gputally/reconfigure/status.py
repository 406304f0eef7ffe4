"""What is configured on a node, what is in effect, and whether the two agree."""

from typing import Literal, get_args

from gputally.model import Record
from gputally.model.text import as_text
from gputally.reconfigure import ControlError, mig_config
from gputally.reconfigure.change import progress_of
from gputally.reconfigure.cluster import NodeView, Survey
from gputally.reconfigure.kube import ApiError
from gputally.reconfigure.outcome import in_effect, mismatches
from gputally.reconfigure.plan.planning import NO_PLUGIN
from gputally.reconfigure.setups import setup_of
from gputally.sharing.reconfiguration import MIG_STATE_LABEL

State = Literal["failed", "pending", "drift", "unmanaged", "ok"]  # the gravest first


class NodeStatus(Record, frozen=True):
    """These fields are public: `sharing status -o json` prints them."""

    node: str
    state: State
    plugin: str
    configured: str
    in_effect: str
    capacity: dict[str, int]
    cordoned: bool
    agent: bool
    details: tuple[str, ...]


def status_of(survey: Survey, view: NodeView) -> NodeStatus:
    plugin = configured = effective = ""
    findings: list[tuple[State, str]] = []
    try:
        plugin, effective = view.plugin.role, in_effect(view).summary
        findings += _findings(view)
        if view.plugin.assumed:
            raise ControlError(NO_PLUGIN)
        outcome = setup_of(survey, view).configured()
        configured = outcome.summary
        findings += (("drift", each) for each in mismatches(outcome, view))
    except ApiError:
        raise
    except ControlError as error:
        findings.append(
            ("failed" if plugin and not view.plugin.assumed else "unmanaged", str(error))
        )
    states = {state for state, _ in findings}
    return NodeStatus(
        node=view.node.name,
        state=next((each for each in get_args(State) if each in states), "ok"),
        plugin=plugin,
        configured=configured,
        in_effect=effective,
        capacity=view.node.capacity,
        cordoned=view.node.spec.unschedulable,
        agent=bool(view.cards),
        details=tuple(as_text(text, 1000) for text in dict.fromkeys(t for _, t in findings)),
    )


def _findings(view: NodeView) -> list[tuple[State, str]]:
    node = view.node
    found: list[tuple[State, str]] = []
    if progress := progress_of(node):
        goal = f"the change to {progress.change.wanted.summary}"
        if progress.is_open:
            who = f"run by {progress.holder}" if progress.holder else "interrupted"
            found.append(("pending", f"{goal} is {progress.phase}, {who}"))
        elif progress.phase == "stuck":
            found.append(("failed", f"{goal} is stuck: {progress.problem}"))
        elif progress.problem:
            found.append(("ok", f"{goal} failed, and was rolled back: {progress.problem}"))
    state = node.label(MIG_STATE_LABEL)
    if state == "failed":
        found.append(("failed", f"mig-manager failed on {node.label(mig_config.LABEL)}"))
    elif state in mig_config.BUSY_STATES:
        found.append(("pending", f"{MIG_STATE_LABEL} is {state}"))
    elif mig_config.PAUSED in node.metadata.labels.values():
        found.append(("failed", f"mig-manager left components {mig_config.PAUSED}"))
    return found
