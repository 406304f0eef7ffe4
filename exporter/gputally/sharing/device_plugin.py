"""NVIDIA's and GKE's device plugins: whole cards, MIG instances, and replicas of either."""

import re
from collections import defaultdict
from collections.abc import Iterable

from gputally.model import MIB
from gputally.model.allocation import Allocation
from gputally.model.cluster import Container, Pod
from gputally.model.hardware import Device
from gputally.sharing import gke, mps, vgpu
from gputally.sharing.facts import Facts, Findings

_ID = re.compile(r"([^:]+)(?:::([0-9]{1,6}))?")

Replicas = dict[str, int | None]  # each ID's replica number; None for an ID of the whole device


def parse_id(facts: Facts, device_id: str) -> tuple[Device, int | None] | None:
    match = _ID.fullmatch(device_id)
    if match and (device := facts.device(match[1])):
        return device, int(match[2]) if match[2] else None
    return gke.parse_id(facts, device_id)


def allocate(facts: Facts, found: Findings) -> None:
    """An ID is recognised by its form, so a renamed resource needs no configuration."""
    advertised = _by_device(facts, (facts.cluster.allocatable or {}).values())
    held: list[tuple[Pod, Container, dict[Device, Replicas]]] = []
    for pod in facts.live_pods:
        found.unlisted.update(
            (pod.uid, each.name)
            for each in pod.containers
            if each.kind == "init" and any(map(facts.resources.is_gpu, each.limits))
        )
        for container, grant in facts.grants(pod):
            held.append((pod, container, _by_device(facts, grant.device_ids.values())))
            for resource, granted in grant.device_ids.items():
                if any(_is_unidentified(facts, resource, each) for each in granted):
                    found.unresolved.add(pod.uid)

    replicas = _replica_counts(facts, advertised, (devices for _, _, devices in held))
    is_mps = "mps" in (
        facts.node_label("nvidia.com/gpu.sharing-strategy"),
        facts.node_label(gke.STRATEGY_LABEL).lower(),
    )
    for device in replicas:
        found.sharing[device.gpu_uuid] = "mps" if is_mps else "time-slicing"
    for pod, container, devices in held:
        by_index = sorted(devices, key=lambda each: facts.card_by_uuid[each.gpu_uuid].index)
        for ordinal, device in enumerate(by_index):
            ids = devices[device]
            count = 1 if None in ids.values() else replicas[device]
            found.add(_allocation(facts, pod, container, device, ids, count, ordinal, is_mps))


def _by_device(facts: Facts, id_lists: Iterable[Iterable[str]]) -> dict[Device, Replicas]:
    devices: dict[Device, Replicas] = defaultdict(dict)
    for ids in id_lists:
        for device_id in ids:
            if parsed := parse_id(facts, device_id):
                devices[parsed[0]][device_id] = parsed[1]
    return devices


def _is_unidentified(facts: Facts, resource: str, device_id: str) -> bool:
    if parse_id(facts, device_id):
        return False
    if resource in (facts.resources.hami.count, facts.resources.volcano.count):
        return not vgpu.card_of_id(facts, device_id)
    return facts.resources.is_gpu(resource) or device_id.startswith(("GPU-", "MIG-"))


def _replica_counts(
    facts: Facts, advertised: dict[Device, Replicas], held: Iterable[dict[Device, Replicas]]
) -> dict[Device, int]:
    """What the kubelet advertises is what is in effect, whatever a label or ConfigMap says."""
    labels = facts.node_label("nvidia.com/gpu.replicas"), facts.node_label(gke.REPLICAS_LABEL)
    labelled = max((int(each) for each in labels if each.isdecimal()), default=0)
    counts: dict[Device, int] = {}
    # An unhealthy or reconfigured device is not advertised, though pods still hold its replicas.
    for devices in held:
        for device, ids in devices.items():
            for number in ids.values():
                if number is not None:
                    counts[device] = max(counts.get(device, labelled), number + 1)
    for device, ids in advertised.items():
        if count := sum(number is not None for number in ids.values()):
            counts[device] = count
    return counts


def _allocation(
    facts: Facts,
    pod: Pod,
    container: Container,
    device: Device,
    ids: Replicas,
    replicas: int,
    ordinal: int,
    is_mps: bool,
) -> Allocation:
    size, total = facts.size(device)
    units = min(len(ids), replicas)
    memory, compute_limit = total and total * units // replicas, None
    if is_mps and None not in ids.values():
        # GKE scales its limits by the replicas asked for; NVIDIA's daemon has one for everyone.
        scale = units if next(iter(ids)).startswith("nvidia") else 1
        daemon_memory = total and total * scale // replicas // MIB * MIB
        uuid = device.mig_uuid or device.gpu_uuid
        memory = mps.memory_limit(container.env, daemon_memory, ordinal, uuid)
        compute_limit = size * mps.compute_limit(container.env, 100 * scale // replicas)
    evidence = f"kubelet device IDs {', '.join(ids)}"
    return Allocation(
        uid=pod.uid,
        container=container.name,
        device=device,
        share=size * units / replicas,
        memory=memory,
        evidence=f"{evidence} ({units} of {replicas} replicas)" if replicas > 1 else evidence,
        compute_limit=compute_limit,
    )
