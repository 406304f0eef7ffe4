"""Sorting a card's processes and allocations by whom they belong to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gputally.attribution.owners import Observed, Place, is_on_host
from gputally.model import total
from gputally.model.allocation import Allocation
from gputally.model.cluster import Pod
from gputally.model.hardware import Card, GpuProcess
from gputally.model.snapshot import ComputeSource, OtherOwner


@dataclass(slots=True, eq=False)
class Claimant:
    """A container, or one of the other owners, on one device. Later steps fill in its figures."""

    owner: Place | OtherOwner
    mig_uuid: str
    allocation: Allocation | None = None
    processes: list[GpuProcess] = field(default_factory=list)
    seen: bool = False  # its processes are known
    memory: int | None = None
    compute: float | None = None
    encoder: float | None = None
    decoder: float | None = None
    compute_source: ComputeSource = "unknown"
    memory_ratio: float | None = None
    charged: float = 0.0

    @property
    def share(self) -> float:
        return self.allocation.share if self.allocation else 0.0


def gather(
    card: Card,
    allocations: Iterable[Allocation],
    pods: Mapping[str, Pod],
    observed: Observed,
    mps_servers: Mapping[int, Place | None],
) -> list[Claimant]:
    claimants = {
        (held.uid, held.container, held.device.mig_uuid): Claimant(
            Place(pods[held.uid], held.container), held.device.mig_uuid, held
        )
        for held in allocations
    }
    for used in card.processes or ():
        owner = _owner(used.pid, observed, mps_servers)
        name = ("", owner) if isinstance(owner, str) else (owner.pod.uid, owner.container)
        key = (*name, used.mig_uuid)
        if key not in claimants:
            claimants[key] = Claimant(owner, used.mig_uuid)
        claimants[key].processes.append(used)
    nameless = {
        used.mig_uuid for used in card.processes or () if used.pid not in observed.processes
    }
    for claimant in claimants.values() if card.processes is not None else ():
        # A holder with no process uses nothing, unless one that cannot be placed may be its own.
        provisional = isinstance(claimant.owner, Place) and claimant.owner.pod.provisional
        if claimant.processes or not (provisional or claimant.mig_uuid in nameless):
            claimant.seen = True
            claimant.memory = total(used.memory for used in claimant.processes)
    return list(claimants.values())


def _owner(
    pid: int, observed: Observed, mps_servers: Mapping[int, Place | None]
) -> Place | OtherOwner:
    if pid in mps_servers:
        return mps_servers[pid] or "mps-server"
    if pid in observed.places:
        return observed.places[pid]
    process = observed.processes.get(pid)
    # Not on the host, it has ended, or it is in a pod that the API server has not told of.
    return "host" if process and is_on_host(process) else "unexplained"
