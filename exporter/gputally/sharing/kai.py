"""KAI's fractions. A reservation pod holds the card for the pods of its group, and pays nothing."""

import contextlib

from gputally.model import MIB
from gputally.model.allocation import Allocation
from gputally.model.cluster import Pod
from gputally.model.hardware import Card, Device
from gputally.sharing.facts import Facts, Findings

FRACTION = "gpu-fraction"
MEMORY = "gpu-memory"
CONTAINER = "gpu-fraction-container-name"
ANNOTATIONS = (FRACTION, MEMORY, CONTAINER)
GROUP_LABEL = "runai-gpu-group"
RESERVED_CARD = "run.ai/reserve_for_gpu_index"  # holds a UUID
_NAMESPACES = ("kai-resource-reservation", "runai-reservation")


def allocate(facts: Facts, found: Findings) -> None:
    cards: dict[str, Card] = {}
    # Ended ones too: a reservation can end before its last consumer.
    reserved = [pod for pod in facts.cluster.pods.values() if pod.namespace in _NAMESPACES]
    for pod in reserved:
        held = [key for key in found.allocations if key[0] == pod.uid]
        uuid = held[0][2].gpu_uuid if held else pod.annotations.get(RESERVED_CARD, "")
        for key in held:
            del found.allocations[key]
        found.unresolved.add(pod.uid)
        if card := facts.card_by_uuid.get(uuid):
            cards[pod.labels.get(GROUP_LABEL, "")] = card
            if pod.ended_at is None:
                found.sharing[uuid] = "kai"
    for pod in facts.live_pods if reserved else ():  # anyone can write KAI's annotations
        groups = {
            group
            for key, group in pod.labels.items()
            if key.partition("/")[0] == GROUP_LABEL and group
        }
        if pod.namespace in _NAMESPACES or not {FRACTION, MEMORY} & pod.annotations.keys():
            continue
        for group in sorted(groups):
            card = cards.get(group)
            if card and (allocation := _allocation(pod, card, group)):
                found.add(allocation)
                found.sharing[card.uuid] = "kai"
            else:
                found.unresolved.add(pod.uid)


def _allocation(pod: Pod, card: Card, group: str) -> Allocation | None:
    key = FRACTION if FRACTION in pod.annotations else MEMORY
    total, fraction = card.memory_total, 0.0
    with contextlib.suppress(ValueError):
        amount = float(pod.annotations[key])
        fraction = amount if key == FRACTION else amount * MIB / total if total else 0
    names = [each.name for each in pod.containers if each.name == pod.annotations.get(CONTAINER)]
    names += (each.name for each in pod.containers if each.kind == "regular")
    if not (0 < fraction <= 1 and names):
        return None
    evidence = f"annotation {key}: {amount:g}, in GPU group {group}"
    memory = total and round(total * fraction)
    return Allocation(pod.uid, names[0], Device(card.uuid), fraction, memory, evidence)
