"""This node's pods, as records that keep only what the agent needs."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from msgspec.structs import replace

from gputally.model.cluster import Container, Metadata, Owner, Pod
from gputally.sources.kubernetes import objects
from gputally.sources.kubernetes.quantity import parse_quantity

# A deleted pod's processes can outlive it, and should still carry its name.
KEEP_DELETED_SECONDS = 300
MAX_DELETED = 1000
MAX_VALUE_LENGTH = 16384


class Interest(NamedTuple):
    """Which of a pod's text to keep."""

    annotations: frozenset[str] = frozenset()
    variables: frozenset[str] = frozenset()
    pinned: tuple[str, ...] = ()  # prefixes of the labels and annotations whose first value holds


class PodStore:
    def __init__(self, interest: Interest, changed: Callable[[], None]) -> None:
        self.pods: dict[str, Pod] = {}
        self.earlier_pins: Mapping[str, Metadata] = {}  # by UID, from before a restart
        self._interest = interest
        self._changed = changed
        self._deleted_at: dict[str, float] = {}  # oldest first

    def replace_all(self, listed: list[objects.Pod]) -> None:
        for uid in self.pods.keys() - {each.metadata.uid for each in listed}:
            self._mark_deleted(uid)
        for each in listed:
            self.update(each, deleted=False)
        self._changed()

    def update(self, raw: objects.Pod, deleted: bool) -> None:
        uid = raw.metadata.uid
        before = self.pods.get(uid)
        if self._deleted_at.pop(uid, None) and before and not deleted:
            before = replace(before, ended_at=None)  # a lagging listing had left it out
        pins = self._pins_of(before) if before else self.earlier_pins.get(uid, Metadata())
        self.pods[uid] = _convert(raw, self._interest, pins, before.ended_at if before else None)
        if deleted:
            self._mark_deleted(uid)
        if self.pods.get(uid) != before:
            self._changed()

    def pins(self) -> dict[str, Metadata]:
        live = (pod for pod in self.pods.values() if pod.ended_at is None)
        return {pod.uid: pins for pod in live if (pins := self._pins_of(pod)) != Metadata()}

    def _pins_of(self, pod: Pod) -> Metadata:
        labels, annotations = (
            {key: value for key, value in each.items() if key.startswith(self._interest.pinned)}
            for each in (pod.labels, pod.annotations)
        )
        return Metadata(labels, annotations)

    def forget_old(self) -> None:
        for uid, deleted_at in list(self._deleted_at.items()):
            recent = time.monotonic() - deleted_at < KEEP_DELETED_SECONDS
            if recent and len(self._deleted_at) <= MAX_DELETED:
                return
            del self.pods[uid], self._deleted_at[uid]
            self._changed()

    def _mark_deleted(self, uid: str) -> None:
        self._deleted_at.setdefault(uid, time.monotonic())
        if self.pods[uid].ended_at is None:
            self.pods[uid] = replace(self.pods[uid], ended_at=time.time())


def _convert(raw: objects.Pod, interest: Interest, pins: Metadata, ended_at: float | None) -> Pod:
    meta, status = raw.metadata, raw.status
    annotations = {
        key: value[:MAX_VALUE_LENGTH]
        for key, value in meta.annotations.items()
        if key in interest.annotations
    }
    owner = max(meta.owner_references, key=lambda each: each.controller, default=None)
    config_hash = meta.annotations.get("kubernetes.io/config.hash", "")
    containers = tuple(_containers(raw, interest))
    return Pod(
        uid=meta.uid,
        namespace=meta.namespace,
        name=meta.name,
        containers=containers,
        labels=meta.labels | pins.labels,
        annotations=annotations | pins.annotations,
        owner=Owner(owner.api_version, owner.kind, owner.name) if owner else None,
        host_pid=raw.spec.host_pid,
        static_uid=config_hash if re.fullmatch("[0-9a-f]{32}", config_hash) else "",
        admitted=bool(
            status.start_time or status.phase == "Running" or any(each.ids for each in containers)
        ),
        started_at=status.start_time.timestamp() if status.start_time else None,
        ended_at=ended_at or _ended_at(status),
    )


def _statuses(status: objects.PodStatus) -> list[objects.ContainerStatus]:
    return (
        status.init_container_statuses
        + status.container_statuses
        + status.ephemeral_container_statuses
    )


def _ended_at(status: objects.PodStatus) -> float | None:
    if status.phase not in ("Succeeded", "Failed"):
        return None
    # Without a time for each main container, an init container's would end the pod too early.
    if not status.container_statuses or not all(map(_finished_at, status.container_statuses)):
        return time.time()
    return max(map(_finished_at, _statuses(status)))


def _finished_at(status: objects.ContainerStatus) -> float:
    """0 if unknown, which is also what a runtime reports for a container that it lost."""
    end = status.state.terminated
    return end.finished_at.timestamp() if end and end.finished_at else 0


def _containers(raw: objects.Pod, interest: Interest) -> Iterator[Container]:
    statuses = {each.name: each for each in _statuses(raw.status)}
    specs: list[tuple[objects.ContainerSpec, Literal["init", "sidecar", "regular", "ephemeral"]]]
    specs = [
        (each, "sidecar" if each.restart_policy == "Always" else "init")
        for each in raw.spec.init_containers
    ]
    specs += ((each, "regular") for each in raw.spec.containers or ())
    specs += ((each, "ephemeral") for each in raw.spec.ephemeral_containers)
    for spec, kind in specs:
        status = statuses.get(spec.name) or objects.ContainerStatus(spec.name)
        ended, earlier = status.state.terminated, status.last_state.terminated
        ids = (status.container_id, earlier.container_id if earlier else "")
        yield Container(
            name=spec.name,
            kind=kind,
            limits={
                resource: amount
                for resource, text in spec.resources.limits.items()
                if "/" in resource and (amount := parse_quantity(text))
            },
            env={each.name: each.value for each in spec.env if each.name in interest.variables},
            ids=tuple(each.rpartition("://")[2] for each in ids if each),
            completed=kind == "init" and ended is not None and ended.exit_code == 0,
        )
