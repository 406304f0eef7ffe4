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
    for user in claimants:
        user.compute = total(used.compute for used in user.processes)
        user.compute_source = "unknown" if user.compute is None else "process"
    _hand_on_from_mps_server(claimants)
    # The driver's sampling is noisy, and over a short window its rows can add up to more than all.
    busy = sum(claimant.compute or 0 for claimant in claimants)
    for user in claimants:
        if busy > 1 and user.compute:
            user.compute /= busy


def gpu_instance_compute(card: Card, instance: Instance) -> float | None:
    if instance.activity is None:
        return None
    return instance.activity * instance.gpu_instance_slices / card.mig_slices


def _hand_on_from_mps_server(claimants: Sequence[Claimant]) -> None:
    server = next((claimant for claimant in claimants if claimant.owner == "mps-server"), None)
    if server is None or server.compute is None:
        return
    running = [claimant for claimant in claimants if claimant.processes and claimant is not server]
    # Some drivers may not keep a list of clients; beside a server, everyone then counts as one.
    listed = [
        claimant for claimant in running if any(used.mps_client for used in claimant.processes)
    ]
    clients = listed or (running if server.compute else [])
    if not clients or (not server.compute and any(client.compute for client in clients)):
        return
    for client, part in zip(clients, _parts(clients), strict=True):
        client.compute = (client.compute or 0) + server.compute * part
        client.compute_source = "estimate"
    server.compute = 0.0


def _divide_instances(card: Card, claimants: Sequence[Claimant]) -> None:
    instances = {instance.uuid: instance for instance in card.instances}
    users: dict[int, list[Claimant]] = defaultdict(list)
    for claimant in claimants:
        instance = instances.get(claimant.mig_uuid)
        if not claimant.processes or claimant.owner == "mps-server":
            measured = instance is not None and instance.activity is not None
            claimant.compute, claimant.compute_source = 0.0, "instance" if measured else "process"
        elif instance:
            users[instance.gpu_instance].append(claimant)
    for sharers in users.values():
        shared = instances[sharers[0].mig_uuid]
        if (compute := gpu_instance_compute(card, shared)) is not None:
            exact = len(sharers) == 1 and not shared.activity_is_estimate
            for sharer, part in zip(sharers, _parts(sharers), strict=True):
                sharer.compute = compute * part
                sharer.compute_source = "instance" if exact else "estimate"


def _parts(claimants: Sequence[Claimant]) -> list[float]:
    """By allocated share. One that holds nothing counts as much as the smallest holder."""
    least = min((claimant.share for claimant in claimants if claimant.share), default=1.0)
    weights = [claimant.share or least for claimant in claimants]
    whole = sum(weights)
    return [weight / whole for weight in weights]
