"""Sorting a card's processes and allocations by whom they belong to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gputally.attribution.owners import Place, is_on_host
from gputally.model import total
from gputally.model.allocation import Allocation, Holdings
from gputally.model.cluster import Pod
from gputally.model.hardware import Card, GpuProcess, Process
from gputally.model.snapshot import ComputeSource, OtherOwner

MPS_SERVER = "nvidia-cuda-mps"  # the kernel keeps 15 bytes of a name


class Observed(NamedTuple):
    """What is known of the PIDs that the driver listed."""

    processes: Mapping[int, Process]
    places: Mapping[int, Place]


@dataclass(slots=True, eq=False)
class Claimant:
    """A container, or one of the other owners, on one device. Later steps fill in its figures."""

    owner: Place | OtherOwner
    mig_uuid: str
    allocation: Allocation | None = None
    processes: list[GpuProcess] = field(default_factory=list)
    memory: int | None = None
    compute: float | None = None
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
    holdings: Holdings,
    observed: Observed,
) -> list[Claimant]:
    claimants = {
        (each.uid, each.container, each.device.mig_uuid): Claimant(
            Place(pods[each.uid], each.container), each.device.mig_uuid, each
        )
        for each in allocations
    }
    for used in card.processes or ():
        owner = _owner(card, used.pid, holdings, observed)
        name = ("", owner) if isinstance(owner, str) else (owner.pod.uid, owner.container)
        key = (*name, used.mig_uuid)
        if key not in claimants:
            claimants[key] = Claimant(owner, used.mig_uuid)
        claimants[key].processes.append(used)
    if card.processes is not None:
        for each in claimants.values():
            each.memory = total(used.memory for used in each.processes)
    return list(claimants.values())


def _owner(card: Card, pid: int, holdings: Holdings, observed: Observed) -> Place | OtherOwner:
    process, place = observed.processes.get(pid), observed.places.get(pid)
    if process is None:
        return "unexplained"
    named_as_server = process.name.startswith(MPS_SERVER)
    if place is None:
        if not is_on_host(process):
            return "unexplained"  # in a pod that the API server has not told of
        return "mps-server" if named_as_server else "host"
    # Any process can take the server's name, so in a pod the name alone is not enough.
    if (
        named_as_server
        and place.pod.host_pid
        and (card.uuid in holdings.mps_cards or not holdings.sharing)
        and not any(each.uid == place.pod.uid for each in holdings.allocations)
    ):
        return "mps-server"
    return place
