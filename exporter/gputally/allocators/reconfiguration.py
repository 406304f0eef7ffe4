"""Signs that another component is about to need the driver for itself."""

from gputally.allocators import hami, volcano
from gputally.allocators.facts import Facts

MIG_STATE_LABEL = "nvidia.com/mig.config.state"
HAMI_MIG_LOCK = "tmp/hami/hami-mig-apply.lock"  # below the host's root


def announced(facts: Facts) -> str:
    """The node label that announces a MIG change or a driver upgrade, or ""."""
    for key, value in facts.cluster.node.labels.items() if facts.cluster.node else ():
        if (key == MIG_STATE_LABEL and value in ("pending", "rebooting")) or (
            key.startswith("nvidia.com/gpu.deploy.") and "paused-for-" in value
        ):
            return f"the node has {key}={value}"
    return ""


def awaiting_instances(facts: Facts) -> set[str]:
    """The UIDs of bound pods for which HAMi or Volcano may be about to re-slice a card."""
    modes = {entry.mode for entry in hami.registered(facts)}
    if "mig" not in modes | {entry.mode for entry in volcano.registered(facts)}:
        return set()
    names = facts.resources.hami, facts.resources.volcano
    wanted = {name for resources in names for name in (resources.count, resources.memory)}
    return {
        pod.uid
        for pod in facts.live_pods
        if any(wanted & container.limits.keys() for container in pod.containers)
        and not any(container.ids for container in pod.containers)
    }
