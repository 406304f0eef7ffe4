"""GKE's device IDs: nvidia0, nvidia0/vgpu1, nvidia0/gi3 and nvidia0/gi3/vgpu1."""

import re

from gputally.model.hardware import Device
from gputally.sharing.facts import Facts

STRATEGY_LABEL = "cloud.google.com/gke-gpu-sharing-strategy"
REPLICAS_LABEL = "cloud.google.com/gke-max-shared-clients-per-gpu"

_ID = re.compile(r"nvidia([0-9]{1,4})(?:/gi([0-9]{1,4}))?(?:/vgpu([0-9]{1,6}))?")


def parse_id(facts: Facts, device_id: str) -> tuple[Device, int | None] | None:
    """The device and the replica. The first number is the card's minor, not its NVML index."""
    match = _ID.fullmatch(device_id)
    if not match or not (card := facts.card_by_minor(int(match[1]))):
        return None
    replica = int(match[3]) if match[3] else None
    if not match[2]:
        return Device(card.uuid), replica
    for instance in card.instances:
        if instance.gpu_instance == int(match[2]):
            return Device(card.uuid, instance.uuid), replica
    return None
