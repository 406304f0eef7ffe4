"""NVIDIA's DRA driver. The pods that share a device split it, and so do a pod's containers."""

import re
from collections import defaultdict

from gputally.model.allocation import Allocation
from gputally.model.cluster import ClaimedDevice, ClaimSharing, Container, Pod
from gputally.model.hardware import Device
from gputally.sharing import mps
from gputally.sharing.facts import Facts, Findings

DRIVER = "gpu.nvidia.com"

_NAME = re.compile(r"gpu-([0-9]{1,4})(?:-mig-(\w+)-([0-9]{1,3})-([0-9]{1,3}))?")
# Compute slices by profile ID, on a card of seven slices and on one of four.
_SLICES = {
    7: {19: 1, 20: 1, 15: 1, 14: 2, 9: 3, 5: 4, 0: 7},
    4: {14: 1, 21: 1, 5: 2, 6: 2, 0: 4},
}

_Holder = tuple[Container, ClaimedDevice, ClaimSharing]


def allocate(facts: Facts, found: Findings) -> None:
    by_name: dict[str, dict[str, list[_Holder]]] = defaultdict(lambda: defaultdict(list))
    for pod in facts.live_pods:
        for container, grant in facts.grants(pod):
            for claimed in grant.claimed:
                if not claimed.driver:  # a kubelet before 1.31 does not name the device
                    found.unresolved.add(pod.uid)
                if claimed.driver != DRIVER:
                    continue
                sharing = facts.cluster.claims.get(claimed)
                if sharing is None:
                    found.unresolved.add(pod.uid)
                by_name[claimed.device][pod.uid].append(
                    (container, claimed, sharing or ClaimSharing())
                )
    for name, pods in by_name.items():
        device = _resolve(facts, found, name, facts.cluster.pods[next(iter(pods))])
        if device:
            _split(facts, found, device, pods)
        else:
            found.unresolved.update(pods)


def _resolve(facts: Facts, found: Findings, name: str, pod: Pod) -> Device | None:
    if device := facts.device(facts.cluster.dra_uuids.get(name, "")):
        return device
    match = _NAME.fullmatch(name)
    if not match or not (card := facts.card_by_minor(int(match[1]))):
        return None
    if not match[2]:
        return Device(card.uuid)
    if match[2].isdecimal():  # up to v25.8: profile ID, start, size
        start, slices = int(match[3]), _SLICES.get(card.mig_slices, {}).get(int(match[2]))
        alike = [each for each in card.instances if each.gpu_instance_slices == slices]
    else:  # since: profile, profile ID, start
        start = int(match[4])
        alike = [each for each in card.instances if re.sub(r"\W", "", each.profile) == match[2]]
    placed = [each for each in alike if each.start in (start, None)]
    return found.pick_instance(facts, pod, card, placed)


def _split(facts: Facts, found: Findings, device: Device, pods: dict[str, list[_Holder]]) -> None:
    size, total = facts.size(device)
    # Admin access is for monitors: it allows use, and holds nothing.
    paying = sum(any(not each.admin_access for _, _, each in held) for held in pods.values())
    strategies = {sharing.strategy for held in pods.values() for _, _, sharing in held}
    if "MPS" in strategies:
        found.sharing[device.gpu_uuid] = "mps"
    elif paying > 1 or "TimeSlicing" in strategies:
        found.sharing.setdefault(device.gpu_uuid, "time-slicing")
    uuid = device.mig_uuid or device.gpu_uuid
    for uid, held in pods.items():
        for container, claimed, sharing in held:
            parts = paying * sum(not each.admin_access for _, _, each in held)
            share = 0.0 if sharing.admin_access else size / parts
            memory, compute_limit = 0 if sharing.admin_access else total and total // parts, None
            if sharing.strategy == "MPS":
                limits = sharing.memory_limit_by_device
                daemon = limits.get(uuid) or limits.get(str(sharing.position))
                limit = mps.memory_limit(
                    container.env, daemon or sharing.memory_limit, sharing.position, uuid
                )
                memory = min(limit, total or 2**50) if limit else memory
                if sharing.thread_percent or mps.THREADS in container.env:
                    percent = sharing.thread_percent or 100
                    compute_limit = size * mps.compute_limit(container.env, percent)
            evidence = f"DRA claim {claimed.claim}, device {claimed.device}"
            if paying > 1:
                evidence += f" (shared by {paying} pods)"
            found.add(
                Allocation(uid, container.name, device, share, memory, evidence, compute_limit)
            )
