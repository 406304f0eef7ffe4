"""What Prometheus knows of each workload's peaks, and of who holds which card now."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from gputally.clients.prometheus import Prometheus
from gputally.errors import InputError
from gputally.model.text import as_text

_WORKLOAD = ("namespace", "workload_kind", "workload", "container")
_SMOOTHING_SECONDS = 300  # any busy process fills its card for an instant
_MOST_STEPS = 2000


class Workload(NamedTuple):
    namespace: str
    kind: str
    name: str
    container: str


class Peak(NamedTuple):
    """The most that one container used of one device."""

    seconds_seen: float = 0
    memory: float | None = None
    compute: float | None = None


class Holding(NamedTuple):
    container: str
    card: str
    share: float
    profile: str


@dataclass(frozen=True)
class History:
    peaks: dict[Workload, Peak]
    holdings: dict[str, list[Holding]]  # by pod UID
    cards: dict[str, list[tuple[str, int]]]  # each one's model and memory, by node


async def read_history(prometheus: Prometheus, window: float, matchers: str = "") -> History:
    def metric(name: str) -> str:
        return f"gputally_{name}{{{matchers}}}"

    async def rows(labels: tuple[str, ...], promql: str) -> dict[tuple[str, ...], float]:
        found = await prometheus.instant(f"max by ({', '.join(labels)}) ({promql})")
        return {
            tuple(as_text(series.get(label, "")) for label in labels): value
            for series, value in found
            if math.isfinite(value)
        }

    span, step = f"{math.ceil(window)}s", math.ceil(max(60, window / _MOST_STEPS))
    info = metric("container_info")
    if (await rows(("exported_namespace",), info)).keys() - {("",)}:
        raise InputError("pods' labels arrive as exported_*", "scrape with honor_labels: true")

    async def peak(of: str) -> dict[tuple[str, ...], float]:
        owners = f"group by (uid, {', '.join(_WORKLOAD)}) (max_over_time({info}[{span}]))"
        highest = f"max by (uid, container) (max_over_time({of}))"
        return await rows(_WORKLOAD, f"{owners} * on (uid, container) group_left {highest}")

    memory = await peak(f"{metric('container_memory_used_bytes')}[{span}]")
    smooth = f"avg_over_time({metric('container_compute_ratio')}[{_SMOOTHING_SECONDS}s])"
    compute = await peak(f"{smooth}[{span}:{_SMOOTHING_SECONDS}s]")
    # A holder with no process has not yet shown what it needs.
    working = f"{info} and on (uid, container) {metric('container_memory_used_bytes')} > 0"
    steps = f"(group by ({', '.join(_WORKLOAD)}) ({working}))[{span}:{step}s]"
    peaks = {
        Workload(*key): Peak(count * step, memory.get(key), compute.get(key))
        for key, count in (await rows(_WORKLOAD, f"count_over_time({steps})")).items()
    }

    holdings, cards = defaultdict(list), defaultdict(list)
    device = ("uid", "container", "gpu_uuid", "mig_uuid", "mig_profile")
    for key, share in (await rows(device, f"{metric('container_allocated_ratio')} > 0")).items():
        holdings[key[0]].append(Holding(key[1], key[2], share, key[4]))
    sizes = f"max by (gpu_uuid) ({metric('gpu_memory_total_bytes')})"
    named = f"{metric('gpu_info')} * on (gpu_uuid) group_left {sizes}"
    for (node, _, model), size in (await rows(("node", "gpu_uuid", "model"), named)).items():
        cards[node].append((model, int(size)))
    if not cards:
        raise InputError(
            f"{prometheus.name} has no present gputally figures, so there is too little history",
            "check that it scrapes the agents, and --series",
        )
    return History(peaks, dict(holdings), dict(cards))
