"""Planning for a node under HAMi's or Volcano's plugin."""

from gputally.reconfigure import ControlError, vgpu_config
from gputally.reconfigure.change import Step
from gputally.reconfigure.components import TITLES
from gputally.reconfigure.outcome import Outcome, mismatches
from gputally.reconfigure.plan.plans import Plan, check_editable
from gputally.reconfigure.setups import VgpuSetup
from gputally.reconfigure.target import Target

_FIRST_WITH_MIG = {"hami": (2, 5), "volcano": (1, 10)}


def vgpu_steps(setup: VgpuSetup, target: Target, plan: Plan) -> tuple[Outcome, list[Step]]:
    present = vgpu_config.settings_of(setup.entry)
    settings = vgpu_config.Settings(
        target.hami_mode or present.mode,
        target.split_count or present.split,
        target.memory_scaling or present.memory_scaling,
    )
    wanted = setup.outcome(settings)
    _check(setup, target, wanted)
    same_file = setup.configured() == wanted and settings.memory_scaling == present.memory_scaling
    if same_file and not mismatches(wanted, setup.view):
        return wanted, []
    # What is verified is also written, so that it does not hang on the global defaults.
    settings.mode, settings.split = wanted.hami_mode, wanted.split or settings.split
    entry = vgpu_config.updated(setup.entry, setup.node.name, settings)
    if entry != setup.entry:
        check_editable(setup.survey, setup.config_map, plan)
    if target.memory_scaling:
        unseen = "" if wanted.memory_mib else "; that takes HAMi and an agent to verify"
        plan.notes.append(f"memory scaling becomes {target.memory_scaling:g}{unseen}")
    if wanted.hami_mode != "mig" and any(each.mode == "mig" for each in setup.cards):
        plan.notes.append(
            "the plugin must turn MIG off; HAMi 2.9 does, on the models that it lists"
        )
    if wanted.hami_mode == "mig" and "mig-manager" in setup.view.components:
        plan.notes.append(
            "mig-manager would undo the plugin's instances whenever it restarts; "
            "label the node nvidia.com/gpu.deploy.mig-manager=false"
        )
    return wanted, [Step("vgpu", setup.entry, entry, setup.config_map)]


def _check(setup: VgpuSetup, target: Target, wanted: Outcome) -> None:
    plugin = setup.plugin
    if wanted.hami_mode == "mig":
        first = _FIRST_WITH_MIG[plugin.role]
        if (plugin.version or first) < first:
            raise ControlError(f"{TITLES[plugin.role]} has MIG from {first[0]}.{first[1]}; upgrade")
        if setup.node.label("nvidia.com/mig.capable") == "false":
            raise ControlError("its cards cannot do MIG; use hami-core")
        if target.split_count or target.memory_scaling:
            raise ControlError("split count and memory scaling need hami-core; leave them out")
    elif setup.split_is_a_flag and target.split_count not in (None, wanted.split):
        raise ControlError(
            "before 1.12, Volcano's plugin takes the split count only from its flag "
            f"--device-split-count; change that in {plugin.daemon_set.ref}, or upgrade"
        )
