"""The kubelet source: which devices each pod was given, kept by pod UID."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Mapping, Set
from pathlib import Path

from gputally.model.cluster import Pod, PodGrants
from gputally.sources import heap
from gputally.sources.health import Health
from gputally.sources.kubelet.client import KubeletClient, KubeletError, Listing

RESYNC_SECONDS = 30
MIN_GAP_SECONDS = 0.2  # a storm of pod events becomes five calls a second


class Kubelet:
    def __init__(
        self,
        socket: Path,
        *,
        ignored_resources: Set[str],
        retry_seconds: float,
        pods: Callable[[], Mapping[str, Pod]],
        changed: Callable[[], None],
    ) -> None:
        self.health = Health("kubelet")
        self.allocatable: dict[str, tuple[str, ...]] | None = None
        self.grants: dict[str, PodGrants] = {}
        self._socket = socket
        self._client = KubeletClient(socket, ignored_resources)
        self._retry_seconds = retry_seconds
        self._pods = pods
        self._changed = changed
        self._wake = asyncio.Event()
        self._allocatable_due = 0.0
        self._socket_seen: tuple[int, int] | None = None

    def pods_changed(self) -> None:
        if any(self._awaits_grants(pod) for pod in self._pods().values()):
            self._wake.set()

    def devices_changed(self) -> None:
        self._allocatable_due = 0
        self._wake.set()

    def check_socket(self) -> None:
        """Notice a stopped or restarted kubelet without calling it."""
        try:
            status = self._socket.stat()
            seen = status.st_ino, status.st_ctime_ns
        except OSError:
            seen = None
        if seen != self._socket_seen:
            self._socket_seen = seen
            self.devices_changed()

    async def run(self) -> None:
        misses = 0
        while True:
            self._wake.clear()
            try:
                await self._refresh()
                self.health.ok()
                # An admitted pod that is not listed yet is asked for again, less and less often.
                waiting = (pod for pod in self._pods().values() if self._awaits_grants(pod))
                misses = misses + 1 if any(pod.admitted for pod in waiting) else 0
                wait = MIN_GAP_SECONDS * 2 ** min(misses, 8) if misses else RESYNC_SECONDS
            except KubeletError as error:
                self.health.fail(str(error))
                self._allocatable_due, wait = 0, self._retry_seconds
            self._changed()
            await asyncio.sleep(MIN_GAP_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(wait, RESYNC_SECONDS) - MIN_GAP_SECONDS):
                    await self._wake.wait()

    def _awaits_grants(self, pod: Pod) -> bool:
        grants = self.grants.get(pod.uid)
        return pod.ended_at is None and not (grants and grants.final)

    async def _refresh(self) -> None:
        # Pods are taken before the call, so that the answer is no older than what it is joined to.
        before = [pod for pod in self._pods().values() if pod.ended_at is None]
        listing = await asyncio.to_thread(self._client.pods)
        allocatable = self.allocatable
        if time.monotonic() >= self._allocatable_due:
            self._allocatable_due = time.monotonic() + RESYNC_SECONDS - 1
            allocatable = await asyncio.to_thread(self._client.allocatable)
        heap.trim()
        self.allocatable = allocatable
        self.grants = join(self.grants, before, listing, self._pods())


def join(
    known: Mapping[str, PodGrants], before: list[Pod], listing: Listing, pods: Mapping[str, Pod]
) -> dict[str, PodGrants]:
    """The kubelet knows pods by name only, and names are reused."""
    listed, copies = dict(listing), Counter(name for name, _ in listing)
    live = {(pod.namespace, pod.name): pod.uid for pod in pods.values() if pod.ended_at is None}
    grants = {uid: each for uid, each in known.items() if uid in pods}
    for pod in before:
        name = pod.namespace, pod.name
        if copies[name] != 1 or live.get(name, pod.uid) != pod.uid:
            continue
        # A restarting kubelet may list a pod without its devices; a pod never gives them back.
        kept = grants.get(pod.uid)
        earlier = kept.containers if kept and kept.final else {}
        grants[pod.uid] = PodGrants(earlier | listed[name], final=pod.admitted)
    return grants
