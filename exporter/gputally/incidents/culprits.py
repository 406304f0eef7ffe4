"""The pods that memory was short through lately, kept for long enough for a scraper to see."""

from typing import NamedTuple

from gputally.incidents.shortage import Memory, Shortage, held_by, used_by
from gputally.model.snapshot import CardUsage, Culprit, container_labels

KEEP_SECONDS = 120  # as long as the peaks


class _Seen(NamedTuple):
    worst: Culprit
    worst_at: float
    last_at: float


class RecentCulprits:
    def __init__(self) -> None:
        self._seen: dict[tuple[str, str, str], _Seen] = {}

    def note(self, at: float, card: CardUsage, memory: Memory, short: Shortage) -> None:
        pods = memory.pods()
        for uid in short.over | short.squatters:
            key, pod = (card.gpu_uuid, memory.mig_uuid, uid), pods[uid]
            over = (used_by(pod) or 0) - (held_by(pod) or 0)
            seen = self._seen.get(key)
            if seen and over < seen.worst.over_bytes and at - seen.worst_at < KEEP_SECONDS:
                self._seen[key] = seen._replace(last_at=at)
                continue
            who = pod[0].identity
            labels = container_labels(card, pod[0]) | {"workload": who.workload, "user": who.user}
            del labels["container"]
            self._seen[key] = _Seen(Culprit(labels, over), at, at)

    def as_of(self, at: float) -> tuple[Culprit, ...]:
        self._seen = {
            key: seen for key, seen in self._seen.items() if abs(at - seen.last_at) < KEEP_SECONDS
        }
        return tuple(self._seen[key].worst for key in sorted(self._seen))
