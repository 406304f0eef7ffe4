"""Dividing a card's compute among its claimants."""

from collections import defaultdict
from collections.abc import Sequence

from gputally.attribution.claimants import Claimant
from gputally.model import total
from gputally.model.hardware import Card, Instance


def divide(card: Card, claimants: Sequence[Claimant]) -> None:
    claimants = [claimant for claimant in claimants if claimant.seen]
    if card.mig_slices:
        _divide_instances(card, claimants)
        return
    for each in claimants:
        each.compute = total(used.compute for used in each.processes)
        each.compute_source = "unknown" if each.compute is None else "process"
    _hand_on_from_mps_server(claimants)
    # The driver's sampling is noisy, and over a short window its rows can add up to more than all.
    busy = sum(each.compute or 0 for each in claimants)
    for each in claimants:
        if busy > 1 and each.compute:
            each.compute /= busy


def gpu_instance_compute(card: Card, instance: Instance) -> float | None:
    if instance.activity is None:
        return None
    return instance.activity * instance.gpu_instance_slices / card.mig_slices


def _hand_on_from_mps_server(claimants: Sequence[Claimant]) -> None:
    server = next((each for each in claimants if each.owner == "mps-server"), None)
    if server is None or server.compute is None:
        return
    running = [each for each in claimants if each.processes and each is not server]
    # Some drivers may not keep a list of clients; beside a server, everyone then counts as one.
    listed = [each for each in running if any(used.mps_client for used in each.processes)]
    clients = listed or (running if server.compute else [])
    if not clients or (not server.compute and any(each.compute for each in clients)):
        return
    for each, part in zip(clients, _parts(clients), strict=True):
        each.compute = (each.compute or 0) + server.compute * part
        each.compute_source = "estimate"
    server.compute = 0.0


def _divide_instances(card: Card, claimants: Sequence[Claimant]) -> None:
    instances = {each.uuid: each for each in card.instances}
    users: dict[int, list[Claimant]] = defaultdict(list)
    for each in claimants:
        instance = instances.get(each.mig_uuid)
        if not each.processes or each.owner == "mps-server":
            measured = instance is not None and instance.activity is not None
            each.compute, each.compute_source = 0.0, "instance" if measured else "process"
        elif instance:
            users[instance.gpu_instance].append(each)
    for sharers in users.values():
        shared = instances[sharers[0].mig_uuid]
        if (compute := gpu_instance_compute(card, shared)) is not None:
            exact = len(sharers) == 1 and not shared.activity_is_estimate
            for each, part in zip(sharers, _parts(sharers), strict=True):
                each.compute = compute * part
                each.compute_source = "instance" if exact else "estimate"


def _parts(claimants: Sequence[Claimant]) -> list[float]:
    """By allocated share. One that holds nothing counts as much as the smallest holder."""
    least = min((each.share for each in claimants if each.share), default=1.0)
    weights = [each.share or least for each in claimants]
    whole = sum(weights)
    return [weight / whole for weight in weights]
