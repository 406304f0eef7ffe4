"""The charged share: an idle holder pays for what it blocks, and a squatter for what it takes."""

from collections.abc import Sequence

from gputally.attribution.claimants import Claimant
from gputally.attribution.owners import Place
from gputally.model.hardware import Card


def charge(card: Card, claimants: Sequence[Claimant]) -> tuple[float, float]:
    """Set each container's charged share. Returns the host's, after and before it is scaled."""
    _set_memory_ratios(card, claimants)
    containers = [each for each in claimants if isinstance(each.owner, Place)]
    others = [each for each in claimants if each.owner in ("host", "mps-server")]
    for each in containers:
        each.charged = max(each.share, each.compute or 0, each.memory_ratio or 0)
    # The MPS server's few MiB are the cost of sharing; counting them would discount every client.
    hosts = [each for each in others if each.owner == "host"]
    other = max(
        sum(each.compute or 0 for each in others), sum(each.memory_ratio or 0 for each in hosts)
    )
    scale = 1 / max(1.0, other + sum(each.charged for each in containers))
    for each in containers:
        each.charged *= scale
    return other * scale, other


def _set_memory_ratios(card: Card, claimants: Sequence[Claimant]) -> None:
    if not card.mig_slices:
        for each in claimants:
            if each.memory is not None and card.memory_total:
                each.memory_ratio = each.memory / card.memory_total
        return
    # No one else can be given what is left of an instance, so it counts whole.
    for instance in card.instances:
        present = [
            each
            for each in claimants
            if each.mig_uuid == instance.uuid and each.owner != "mps-server"
        ]
        for each in present:
            each.memory_ratio = card.size_of(instance) / len(present)
