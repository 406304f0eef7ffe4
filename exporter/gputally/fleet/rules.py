"""The one definition of over, idle, full and squatter. What is unknown is none of them.

The alerts in deploy/rules and the agent's page use the same three thresholds.
"""

from collections.abc import Sequence

from gputally.model import total
from gputally.model.snapshot import CardUsage, ContainerUsage

IDLE_BELOW = 0.01  # of what is held
LIMIT_NEAR_ABOVE = 0.95
CARD_FULL_ABOVE = 0.9
_UNREMARKABLE_THROTTLING = ("app-clocks", "display-clocks", "sync-boost")

# One pod's containers on one device. They are judged together, since a sidecar may use what
# another container was given.
PodOnDevice = Sequence[ContainerUsage]


def is_resolved(pod: PodOnDevice) -> bool:
    """Whether all that the pod holds there is known."""
    return all(container.allocated_ratio is not None for container in pod)


def is_squatter(pod: PodOnDevice) -> bool:
    """Whether it uses a device that it was not given."""
    return is_resolved(pod) and any(container.unallocated for container in pod)


def is_over(pod: PodOnDevice) -> bool:
    """Whether it uses more memory than it was given. One that was given none is not over."""
    used = total(container.memory_used_bytes for container in pod)
    held = total(container.memory_allocated_bytes for container in pod)
    return is_resolved(pod) and bool(used and held and used > held)


def is_full(pod: PodOnDevice, sharing: str) -> bool:
    """Whether it is close to a memory limit that is enforced, and not yet over it."""
    near = any(_is_near_its_limit(container, sharing) for container in pod)
    return near and is_resolved(pod) and not is_over(pod)


def is_idle(compute_ratio: float | None, allocated_ratio: float | None) -> bool:
    """Whether a holder computes for next to none of what it holds."""
    if compute_ratio is None or allocated_ratio is None:
        return False
    return compute_ratio < IDLE_BELOW * allocated_ratio


def is_card_full(used_bytes: int | None, total_bytes: int | None) -> bool:
    return bool(used_bytes and total_bytes and used_bytes > CARD_FULL_ABOVE * total_bytes)


def is_slowed(card: CardUsage) -> bool:
    return any(on and why not in _UNREMARKABLE_THROTTLING for why, on in card.throttled.items())


def _is_near_its_limit(container: ContainerUsage, sharing: str) -> bool:
    """Compares the limit with the count on which it acts in that sharing mode."""
    if sharing == "mps":
        processes = container.processes or ()
        used = max((process.memory_used_bytes or 0 for process in processes), default=0)
    elif sharing in ("mig", "hami"):
        used = container.hami_memory_used_bytes or container.memory_used_bytes or 0
    else:
        return False
    limit = container.memory_allocated_bytes
    return bool(limit and used > LIMIT_NEAR_ABOVE * limit)
