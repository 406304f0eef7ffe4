"""From the scrapes of one device: whether its memory was short near a time, and through whom."""

from typing import NamedTuple, cast, get_args

from gputally.incidents.culprits import KEEP_SECONDS
from gputally.incidents.episode import by_blame
from gputally.incidents.scrapes import DeviceHistory, Figures, Scrape
from gputally.incidents.shortage import Memory, Shortage, shortage
from gputally.model.allocation import Sharing
from gputally.model.incidents import IncidentKind, Party, Scene
from gputally.model.snapshot import ContainerUsage, Identity, OtherOwner

_USED, _PEAK = "container_memory_used_bytes", "container_memory_peak_bytes"
_HELD, _UNALLOCATED = "container_memory_allocated_bytes", "container_unallocated"
_OVER = "incident_over_bytes"


class Hindsight(Scene, frozen=True, kw_only=True):
    """`peak_at` is the time of a scrape, and each use is the most in the 2 minutes before it."""

    uid: str  # of the pod that was asked about
    kind: IncidentKind | None  # None if memory was not seen to be short
    has_peaks: bool  # False for an agent of a release that shows only the moments of its scrapes


class _Look(NamedTuple):
    at: float
    total_bytes: int
    used_bytes: int
    short: Shortage | None
    culprits: frozenset[str]


def hindsight(uid: str, history: DeviceHistory, at: float) -> Hindsight | None:
    """None if the device's memory is not known for that time."""
    scrapes = history.scrapes
    pods = {uid for scrape in scrapes.values() for uid in scrape.pods}
    shares = {uid: _share(uid, history) for uid in pods}
    # The agent's own verdict rests on single looks. Peaks can be up to 2 minutes apart.
    has_verdict = any(_OVER in pod for scrape in scrapes.values() for pod in scrape.pods.values())
    looks = [_look(time, scrape, shares, has_verdict) for time, scrape in scrapes.items()]
    look = min(filter(None, looks), key=lambda look: _by_relevance(look, at), default=None)
    if look is None:
        return None
    labels, others = history.labels, scrapes[look.at].device.get("gpu_other_memory_bytes", {})
    is_full = look.short and look.short.full
    return Hindsight(
        uid=uid,
        node=labels.get("node", ""),
        gpu=int(labels["gpu"]) if labels.get("gpu", "").isdecimal() else 0,
        gpu_uuid=labels.get("gpu_uuid", ""),
        model=labels.get("model", ""),
        sharing=cast(Sharing, history.pod_labels[uid].get("sharing", "unknown")),
        mig_uuid=labels.get("mig_uuid", ""),
        mig_profile=labels.get("mig_profile", ""),
        kind="full" if is_full else "squeezed" if look.culprits or look.short else None,
        peak_at=look.at,
        memory_total_bytes=look.total_bytes,
        memory_used_bytes=look.used_bytes,
        other_memory_bytes={key: others[key] for key in get_args(OtherOwner) if others.get(key)},
        pods=tuple(
            sorted((_party(uid, history, shares[uid], look) for uid in sorted(pods)), key=by_blame)
        ),
        has_peaks=any(_PEAK in pod for scrape in scrapes.values() for pod in scrape.pods.values()),
    )


def _by_relevance(look: _Look, at: float) -> tuple[float, ...]:
    """Of scrapes that cover the time, one with fewer culprits has less of another spike in it."""
    distance = (
        max(0, at - look.at, look.at - KEEP_SECONDS - at) if look.short or look.culprits else 0
    )
    nearness = abs(look.at - at)
    return (
        not look.culprits,
        not look.short,
        distance,
        len(look.culprits),
        -look.used_bytes,
        nearness,
    )


def _look(
    at: float, scrape: Scrape, shares: dict[str, int | None], has_verdict: bool
) -> _Look | None:
    total = _sum(scrape.device, "gpu_memory_total_bytes", "mig_memory_total_bytes")
    used = _sum(scrape.device, "gpu_memory_peak_bytes")
    if used is None:  # an instance has no peak of its own
        used = _sum(scrape.device, "gpu_memory_used_bytes", "mig_memory_used_bytes")
        falls = ((_most(pod) or 0) - (_sum(pod, _USED) or 0) for pod in scrape.pods.values())
        used = None if used is None else used + max(falls, default=0)
    if not total or used is None:
        return None
    used = min(used, total)
    containers = [_as_container(uid, pod, shares[uid]) for uid, pod in scrape.pods.items()]
    short = shortage(Memory("", "", total, used, containers))
    culprits = frozenset(uid for uid, pod in scrape.pods.items() if _OVER in pod)
    if short and not has_verdict:
        culprits = short.over | short.squatters
    return _Look(at, total, used, short, culprits)


def _share(uid: str, history: DeviceHistory) -> int | None:
    """Its peak outlasts it, so this is taken from all the scrapes."""
    seen = _figures_of(uid, history)
    shares = [
        sum(pod[_HELD].values())
        for pod in seen
        if _HELD in pod and pod[_HELD].keys() >= pod.get(_UNALLOCATED, {}).keys()
    ]
    # It may have come and gone between two scrapes.
    implied = (
        max(0, most - over)
        for pod in seen
        if (most := _most(pod)) and (over := _sum(pod, _OVER)) is not None
    )
    return max(shares) if shares else next(implied, None)


def _party(uid: str, history: DeviceHistory, share: int | None, look: _Look) -> Party:
    labels = history.pod_labels[uid]
    names = "namespace", "pod", "tenant", "workload_kind", "workload", "user"
    namespace, pod, tenant, workload_kind, workload, user = (labels.get(key, "") for key in names)
    peaks = [most for figures in _figures_of(uid, history) if (most := _most(figures)) is not None]
    return Party(
        namespace=namespace,
        pod=pod,
        uid=uid,
        tenant=tenant,
        workload_kind=workload_kind,
        workload=workload,
        user=user,
        memory_allocated_bytes=share,
        memory_used_bytes=_most(history.scrapes[look.at].pods.get(uid, {})),
        memory_peak_bytes=max(peaks, default=None),
        culprit=uid in look.culprits,
        squeezed=bool(look.short and uid in look.short.squeezed),
    )


def _figures_of(uid: str, history: DeviceHistory) -> list[Figures]:
    return [scrape.pods[uid] for scrape in history.scrapes.values() if uid in scrape.pods]


def _most(pod: Figures) -> int | None:
    return _sum(pod, _PEAK, _USED)


def _sum(figures: Figures, *metrics: str) -> int | None:
    """Of the first of these metrics that is there."""
    return next((sum(figures[name].values()) for name in metrics if name in figures), None)


def _as_container(uid: str, pod: Figures, share: int | None) -> ContainerUsage:
    """The whole pod at its peak, with no more than `shortage` reads."""
    return ContainerUsage(
        namespace="",
        pod="",
        uid=uid,
        container="",
        identity=Identity("", "", "", "", {}),
        mig_uuid="",
        mig_profile="",
        allocated_ratio=None if share is None else float(bool(share)),
        memory_allocated_bytes=share,
        compute_limit_ratio=None,
        evidence="",
        unallocated=bool(_sum(pod, _UNALLOCATED)),
        processes=None,
        memory_used_bytes=_most(pod),
        hami_memory_used_bytes=None,
        compute_ratio=None,
        compute_source="unknown",
        memory_ratio=None,
        charged_ratio=0.0,
    )
