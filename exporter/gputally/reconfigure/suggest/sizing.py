"""The size that each container of a pod has, and the smallest that would do."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gputally.allocators.resources import Resources
from gputally.attribution.workload import workload_of
from gputally.model import MIB, cluster
from gputally.model.text import as_text
from gputally.reconfigure.geometry import plain_name
from gputally.reconfigure.objects import Pod, counts_devices
from gputally.reconfigure.suggest.history import History, Holding, Peak, Workload
from gputally.reconfigure.suggest.pools import Pool
from gputally.reconfigure.target import MAX_CARDS

TOO_LITTLE_HISTORY = "too little history"


@dataclass(frozen=True)
class Policy:
    headroom: float
    least_history: float  # seconds


class Need(NamedTuple):
    """What one container needs of one device."""

    workload: Workload
    now: int
    size: int
    note: str


class Sizer:
    def __init__(self, pool: Pool, history: History, policy: Policy) -> None:
        self._pool, self._history, self._policy = pool, history, policy
        self._running: dict[Workload, int] = {}

    def of_running(self, pod: Pod, holdings: Sequence[Holding]) -> list[Need]:
        needs = self._needs(pod, holdings, {})
        self._running |= {need.workload: need.now for need in needs}
        return needs

    def of_pending(self, pod: Pod) -> list[Need]:
        """A waiting pod's needs. Its request says little, so its running siblings' size counts."""
        return self._needs(pod, list(asked_for(pod, self._pool.memory)), self._running)

    def _needs(
        self, pod: Pod, holdings: Sequence[Holding], known: dict[Workload, int]
    ) -> list[Need]:
        devices = Counter(holding.container for holding in holdings)
        needs = []
        for held in holdings:
            workload = _workload(pod, held.container)
            now = known.get(workload, self._size_of(held))
            size, note = self._fit(workload, now, devices[held.container])
            if note and not held.profile:  # nothing has held it to its share so far
                seen = self._history.peaks.get(workload, Peak()).memory
                size = max(size, self._pool.smallest(seen or 0, 0))
            needs.append(Need(workload, now, size, note))
        return needs

    def _size_of(self, held: Holding) -> int:
        names, profile = [size.name for size in self._pool.sizes], plain_name(held.profile)
        if profile in names:
            return names.index(profile)
        # A MIG instance has a little less than its share of the card's memory.
        return self._pool.smallest(0.9 * held.share * self._pool.memory, held.share - 1e-6)

    def _fit(self, workload: Workload, now: int, devices: int) -> tuple[int, str]:
        pool, peak = self._pool, self._history.peaks.get(workload, Peak())
        if devices > 1:  # CUDA gives a process one MIG instance at most
            return now, "it uses several devices"
        if peak.memory is None or peak.seconds_seen < self._policy.least_history:
            return now, TOO_LITTLE_HISTORY
        margin = 1 + self._policy.headroom
        if peak.compute is None:
            size = pool.smallest(peak.memory * margin, pool.sizes[now].compute)
            return size, "its compute was not measured, so it keeps that"
        return pool.smallest(peak.memory * margin, peak.compute * margin), ""


def asked_for(pod: Pod, card_memory: int) -> Iterator[Holding]:
    """The devices that a pod asks for. All but MIG and amounts of memory count as whole cards."""
    for container in pod.spec.containers:
        requests, share = container.requests, 1.0
        for names in (Resources().hami, Resources().volcano):
            memory = requests[names.memory] * MIB / card_memory
            if memory := memory or requests[names.memory_percentage] / 100:
                share = max(memory, requests[names.cores] / 100)
        for name in filter(counts_devices, requests):
            profile = plain_name(name.partition("/mig-")[2])
            count = min(requests[name], MAX_CARDS + 1)
            yield from [Holding(container.name, "", share, profile)] * count


def _workload(pod: Pod, container: str) -> Workload:
    meta, owner, started = pod.metadata, pod.owner, pod.status.start_time
    record = cluster.Pod(
        meta.uid,
        meta.namespace,
        meta.name,
        labels=meta.labels,
        annotations=meta.annotations,
        owner=cluster.Owner(owner.api_version, owner.kind, owner.name) if owner.kind else None,
        started_at=started.timestamp() if started else time.time(),
    )
    kind, name = map(as_text, workload_of(record))
    return Workload(meta.namespace, kind, name, container)
