"""Who holds what, in the same terms for every allocator."""

from typing import Literal

from gputally.model import Record
from gputally.model.hardware import Device

Sharing = Literal["exclusive", "time-slicing", "mps", "mig", "hami", "kai", "unknown"]


class Allocation(Record, frozen=True):
    """One container's hold on one device."""

    uid: str
    container: str
    device: Device
    share: float
    memory: int | None
    evidence: str  # the device IDs or annotation behind it, for a person to read
    compute_limit: float | None = None
    cache_directories: tuple[str, ...] = ()  # where HAMi's library keeps its count, likeliest first


class Holdings(Record, frozen=True):
    """The allocations of a node's live pods, and how far they can be relied on."""

    allocations: tuple[Allocation, ...] = ()
    sharing: dict[str, Sharing] = {}  # by card UUID; empty until the cluster has answered
    mps_cards: frozenset[str] = frozenset()  # includes MPS on MIG, whose `sharing` is "mig"
    settled: frozenset[str] = frozenset()  # UIDs of the pods whose allocations are all known
    # (pod UID, container) pairs that may have been given a device which no source names.
    unlisted: frozenset[tuple[str, str]] = frozenset()
