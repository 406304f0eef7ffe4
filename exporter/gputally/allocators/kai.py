"""KAI's fractions. A reservation pod holds the card for the pods of its group, and pays nothing."""

import contextlib
import math

from gputally.allocators.facts import Doubt, Facts, Findings
from gputally.model import MIB
from gputally.model.allocation import Allocation
from gputally.model.cluster import Pod
from gputally.model.hardware import Card, Device

FRACTION = "gpu-fraction"
MEMORY = "gpu-memory"
CONTAINER = "gpu-fraction-container-name"
ANNOTATIONS = (FRACTION, MEMORY, CONTAINER)
GROUP_LABEL = "runai-gpu-group"
RESERVED_CARD = "run.ai/reserve_for_gpu_index"  # holds a UUID
_NAMESPACES = ("kai-resource-reservation", "runai-reservation")
_NO_FRACTION = Doubt(
    f"has a {GROUP_LABEL} with no reservation pod here, or no valid {FRACTION} or {MEMORY}",
    f"recreate the pod through KAI, whose reservation pods must run in {_NAMESPACES[0]}",
)


def allocate(facts: Facts, found: Findings) -> None:
    cards: dict[str, Card] = {}
    # Ended ones too: a reservation can end before its last consumer.
    reserved = [pod for pod in facts.cluster.pods.values() if pod.namespace in _NAMESPACES]
    for pod in reserved:
        held = [key for key in found.allocations if key[0] == pod.uid]
        uuid = held[0][2].gpu_uuid if held else pod.annotations.get(RESERVED_CARD, "")
        for key in held:
            del found.allocations[key]
        found.waiting.add(pod.uid)  # it holds the card for others, so it is never judged
        if card := facts.card_by_uuid.get(uuid):
            cards[pod.labels.get(GROUP_LABEL, "")] = card
            if pod.ended_at is None:
                found.sharing[uuid] = "kai"
    for pod in facts.live_pods if reserved else ():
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
                found.doubt(pod, _NO_FRACTION, [card.uuid] if card else facts.cards_in_use(pod))


def _allocation(pod: Pod, card: Card, group: str) -> Allocation | None:
    total = card.memory_total
    # KAI admits only one of the two. If a pod has added the other since, the larger holds.
    fraction, amount, key = max(
        (_number(pod, FRACTION), _number(pod, FRACTION), FRACTION),
        (_number(pod, MEMORY) * MIB / total if total else 0, _number(pod, MEMORY), MEMORY),
    )
    named = pod.annotations.get(CONTAINER)
    names = [container.name for container in pod.containers if container.name == named]
    names += (container.name for container in pod.containers if container.kind == "regular")
    if not (0 < fraction <= 1 and names):
        return None
    evidence = f"annotation {key}: {amount:g}, in GPU group {group}"
    memory = total and round(total * fraction)
    return Allocation(pod.uid, names[0], Device(card.uuid), fraction, memory, evidence)


def _number(pod: Pod, key: str) -> float:
    """0 if the annotation is missing or no number."""
    with contextlib.suppress(KeyError, ValueError):
        if math.isfinite(number := float(pod.annotations[key])):
            return number
    return 0
