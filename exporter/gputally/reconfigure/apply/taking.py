"""Taking one step. Each may be taken again, from wherever an earlier try stopped."""

from gputally.reconfigure import ControlError, mig_config, plugin_config
from gputally.reconfigure.apply.drain import Drain
from gputally.reconfigure.apply.worksite import Worksite
from gputally.reconfigure.change import Step
from gputally.reconfigure.cluster import NodeView, Survey
from gputally.reconfigure.outcome import MPS_CAPABLE
from gputally.reconfigure.plan.steps import ROLES, check_defined, vgpu_edit
from gputally.sharing.reconfiguration import MIG_STATE_LABEL


def take(site: Worksite, drain: Drain, step: Step) -> None:
    check_defined(Survey(site.cluster), step)
    drain.check_again()
    if step.kind == "mig":
        _select_mig_config(site, drain, step)
    elif step.kind == "plugin":
        # The running pods may not see a new key for minutes, and crash on a label that names it.
        site.restart(*ROLES["plugin"])
        drain.check_again()
        site.journal.record({plugin_config.LABEL: step.after or None})
    else:
        site.edit(vgpu_edit(site.name, step))
        site.restart(*ROLES["vgpu"])


def _select_mig_config(site: Worksite, drain: Drain, step: Step) -> None:
    """mig-manager acts when it starts and when the label changes, and on nothing else.

    Its state does not say which config it is about. So the state is removed whenever it is made to
    act, and only a state written after that counts.
    """
    if step.after != mig_config.DISABLED:
        site.wait(lambda: _mps_remains(site.view()))
    node, undoing = site.cluster.node(site.name), site.journal.progress.phase == "undoing"
    label = node.label(mig_config.LABEL)
    busy = node.label(MIG_STATE_LABEL) in mig_config.BUSY_STATES
    if busy and not undoing:  # an earlier try got this far
        _await_result(site)
    if label not in ("", step.after) and step.config_map and not undoing:
        # The running pod may not see a new config yet. The next one reports on the old label
        # first, and that report must not be taken for the answer.
        site.journal.record({MIG_STATE_LABEL: None})
        site.restart("mig-manager")
        _await_result(site)
    drain.check_again()
    site.journal.record({mig_config.LABEL: step.after, MIG_STATE_LABEL: None})
    if label in ("", step.after) or (busy and undoing):
        site.restart("mig-manager")
    result = _await_result(site)
    _unpause(site)
    if result != "success":
        raise ControlError(f"mig-manager reports {result} for {step.after}")


def _mps_remains(view: NodeView) -> list[str]:
    """mig-manager does not wait for the daemon, whose pod comes back while the label is there."""
    remains = view.pods_of("mps") or view.node.label(MPS_CAPABLE) == "true"
    return ["the MPS daemon still runs"] if remains else []


def _await_result(site: Worksite) -> str:
    state = ""

    def outstanding() -> list[str]:
        nonlocal state
        state = site.cluster.node(site.name).label(MIG_STATE_LABEL)
        return [] if state in ("success", "failed") else [f"mig-manager is {state or 'silent'}"]

    site.wait(outstanding)
    return state


def _unpause(site: Worksite) -> None:
    """After a failure mig-manager can leave the plugin paused, even through its next success."""
    labels = site.cluster.node(site.name).metadata.labels
    if paused := [key for key, value in labels.items() if value == mig_config.PAUSED]:
        site.journal.record(dict.fromkeys(paused, "true"))
