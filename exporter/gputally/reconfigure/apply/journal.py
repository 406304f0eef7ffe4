"""Holding a node for one run, and recording the run's progress on it.

The hold is a counter that the run keeps raising. Another run watches the counter, as Kubernetes's
own leader election does, so no two clocks need agree.
"""

import contextlib
import getpass
import itertools
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from gputally.model.text import as_text
from gputally.reconfigure import ControlError
from gputally.reconfigure.change import ANNOTATION, Progress, progress_of
from gputally.reconfigure.cluster import Cluster
from gputally.reconfigure.kube import ApiError
from gputally.reconfigure.objects import Node

EVENT_NAMESPACE = "default"  # where the events of objects without a namespace go


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    poll: float
    step: float
    drain: float

    @property
    def beat(self) -> float:
        return 5 * self.poll

    @property
    def lease(self) -> float:
        return 3 * self.beat


class HeldError(ControlError):
    """Another run has the node, so this one must not touch it, not even to roll back."""


class Journal:
    def __init__(
        self, cluster: Cluster, node: Node, timing: Timing, say: Callable[[str], None]
    ) -> None:
        self._cluster, self._node, self._timing, self._say = cluster, node, timing, say
        self._holder = f"{_user()}@{socket.gethostname()} (run {secrets.token_hex(3)})"
        self._written_at, self._beats = 0.0, itertools.count(1)

    def take(self, found: Progress | None, progress: Progress) -> None:
        """Replace `found`, once its run is seen to be over."""
        deadline = time.monotonic() + (found.lease_seconds if found and found.holder else 0)
        if found and found.holder:
            self._say(f"seeing whether {as_text(found.holder)} is still at work")
        while time.monotonic() < deadline and progress_of(self._read()) == found:
            time.sleep(self._timing.poll)
        self.progress = replace(progress, holder=self._holder, lease_seconds=self._timing.lease)
        self._write(self.progress, lambda present: present == found, {}, {})

    def record(
        self,
        labels: Mapping[str, str | None] = {},
        unschedulable: bool | None = None,
        **changes: Any,
    ) -> None:
        """One patch, so that the record and the node never disagree."""
        progress = replace(self.progress, beat=next(self._beats), **changes)
        spec = {"unschedulable": True} if unschedulable else {}
        self._write(progress, self._is_ours, labels, spec)
        self.progress = progress

    def renew(self) -> None:
        if time.monotonic() - self._written_at > self._timing.beat:
            self.record()

    def release(self, progress: Progress | None, *, uncordon: bool = False) -> None:
        left = progress and replace(
            progress,
            holder="",
            beat=0,
            lease_seconds=0,
            cordoned=progress.cordoned and not uncordon,
        )
        self._write(left, self._is_ours, {}, {"unschedulable": None} if uncordon else {})

    def _is_ours(self, present: Progress | None) -> bool:
        return bool(present and present.holder == self._holder)

    def _read(self) -> Node:
        return self._cluster.node(self._node.name)

    def _write(
        self,
        progress: Progress | None,
        may_replace: Callable[[Progress | None], bool],
        labels: Mapping[str, str | None],
        spec: Mapping[str, object],
    ) -> None:
        text = progress and msgspec.json.encode(progress).decode()
        while True:
            node = self._read()
            present = progress_of(node)
            if present == progress:  # a write can arrive though its answer is lost
                break
            if not may_replace(present):
                holder = as_text(present.holder) if present and present.holder else "another run"
                raise HeldError(f"{holder} is changing it; wait for that to end")
            metadata = {
                "resourceVersion": node.metadata.resource_version,
                "annotations": {ANNOTATION: text},
                "labels": labels,
            }
            try:
                path = f"/api/v1/nodes/{node.name}"
                self._cluster.api.send("PATCH", path, {"metadata": metadata, "spec": spec})
                break
            except ApiError as error:
                if error.status != 409:
                    raise
        self._written_at = time.monotonic()

    def event(self, reason: str, message: str, *, warning: bool = False) -> None:
        """For the user, and for kubectl describe node. Losing one is no cause to stop halfway."""
        self._say(message)
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        node = {"kind": "Node", "name": self._node.name, "uid": self._node.metadata.uid}
        event = {
            "metadata": {"name": f"{self._node.name[:230]}.{time.time_ns():x}"},
            "involvedObject": {"apiVersion": "v1"} | node,
            "type": "Warning" if warning else "Normal",
            "reason": f"Sharing{reason}",
            "message": message[:1000],
            "source": {"component": "gputally"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with contextlib.suppress(ApiError):
            path = f"/api/v1/namespaces/{EVENT_NAMESPACE}/events"
            self._cluster.api.send("POST", path, event, once=True)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's UID may have no name
        return "someone"
