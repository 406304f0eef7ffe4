"""The agent: it runs the sources, takes a sample each interval, and keeps the latest snapshot."""

import asyncio
import contextlib
import functools
import logging
import time

from msgspec.structs import replace

from gputally import sharing
from gputally.agent.courtesy import Courtesy
from gputally.agent.pipeline import Pipeline
from gputally.agent.settings import Settings
from gputally.attribution.tenants import sum_by_tenant
from gputally.model.hardware import Card
from gputally.model.snapshot import Snapshot, SourceStatus
from gputally.sources.cluster import ClusterSource
from gputally.sources.dcgm import Dcgm
from gputally.sources.hami import HamiCaches
from gputally.sources.kubernetes import credentials
from gputally.sources.kubernetes.pods import Interest
from gputally.sources.nvml.driver import DEADLINE_SECONDS, Driver
from gputally.sources.proc import NO_HOST_PIDS, ProcessTable

_SIDE_SOURCE_INTERVALS = 5  # HAMi's files and DCGM are read at most this many samples apart
_SIDE_SOURCE_SECONDS = 5.0  # and at most this often, unless samples come faster still
_LOCK_POLL_SECONDS = 0.25
_API_GRACE_SECONDS = 300

log = logging.getLogger("gputally")


class StaleLibraryError(Exception):
    """The driver was upgraded under this container, and only a new one gets the new library."""


class Agent:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        config, interval = settings.config, settings.interval
        side_period = min(_SIDE_SOURCE_SECONDS, _SIDE_SOURCE_INTERVALS * interval)
        self._driver = Driver(settings.nvml_library, settings.host_root)
        self._processes = ProcessTable(settings.proc_root)
        self._sees_processes = self._processes.sees_the_node()
        self._cluster = ClusterSource(
            settings.node_name,
            functools.partial(credentials.from_kubeconfig, settings.kubeconfig)
            if settings.kubeconfig
            else credentials.in_cluster,
            settings.kubelet_socket,
            interest=Interest(
                sharing.ANNOTATIONS | config.pod_annotations, sharing.VARIABLES, sharing.PINNED
            ),
            namespace_keys=config.namespace_keys,
            ignored_resources=config.resources.per_unit,
            retry_seconds=interval,
        )
        self._hami = HamiCaches(settings.host_root, side_period)
        self._dcgm = Dcgm(settings.dcgm_url, side_period) if settings.dcgm_url else None
        self._courtesy = Courtesy(settings.host_root, config.resources)
        self._sample_now = asyncio.Event()
        self._pipeline = Pipeline(config)
        self._snapshot = Snapshot(settings.node_name, sources=self._statuses())
        self._sampled_at = time.monotonic()

    def snapshot(self) -> Snapshot:
        """The latest sample, or one without figures if sampling has stalled."""
        return replace(self._snapshot, cards=(), tenants=()) if self._stalled() else self._snapshot

    def why_unready(self) -> str:
        """What would make the figures mislead, or "". A figure that is absent misleads no one."""
        if self._snapshot.taken_at is None or self._stalled():
            return "no recent sample"
        if not self._sees_processes:
            return NO_HOST_PIDS
        in_kubernetes = self.settings.kubeconfig or credentials.is_in_a_pod()
        if in_kubernetes and self._cluster.api.health.seconds_down() > _API_GRACE_SECONDS:
            return f"the list of pods is out of date: {self._cluster.api.health.status().problem}"
        return ""

    def _stalled(self) -> bool:
        allowed = 2 * self.settings.interval + DEADLINE_SECONDS + 1
        return time.monotonic() - self._sampled_at > allowed

    async def run(self) -> None:
        """Until it is cancelled, or raises StaleLibraryError."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._cluster.run())
                tasks.create_task(self._hami.run())
                if self._dcgm:
                    tasks.create_task(self._dcgm.run())
                tasks.create_task(self._follow_cluster())
                await self._sample_for_ever()
        finally:
            await self._driver.close()

    async def _follow_cluster(self) -> None:
        """Between samples too, since the driver must be let go within a second."""
        while True:
            polling = self._courtesy.needs_polling() or self._hami.in_use
            await _wait(self._cluster.changed, _LOCK_POLL_SECONDS if polling else 0.8)
            self._consider_releasing()
            await asyncio.sleep(0.05)  # a burst of events is handled once

    def _consider_releasing(self) -> None:
        reason = self._courtesy.reason(self._cluster.view())
        if bool(reason) != self._driver.released:
            log.info(f"letting go of the driver: {reason}" if reason else "taking the driver back")
            self._driver.set_released(bool(reason))
            self._sample_now.set()

    async def _sample_for_ever(self) -> None:
        # The node may be in the middle of a change, so the driver is not opened before it is known.
        while not self._cluster.api.node_tried:  # noqa: ASYNC110 - it is over in moments
            await asyncio.sleep(0.02)
        self._consider_releasing()
        interval = self.settings.interval
        while not self._driver.library_is_stale:
            began = time.monotonic()
            self._snapshot = await self._sample()
            self._sampled_at = time.monotonic()
            # The first samples come sooner, so that pods show as soon as the cluster has answered.
            starting = not (self._cluster.api.tried and self._cluster.kubelet.health.tried)
            pause = min(interval, 1.0) if starting else interval
            await _wait(self._sample_now, max(0.01, began + pause - time.monotonic()))
        raise StaleLibraryError

    async def _sample(self) -> Snapshot:
        reading = await self._driver.read()
        self._cluster.tidy()
        cards = tuple(map(self._complete, reading.cards))
        pids = {each.pid for card in cards for each in card.processes or ()}
        usage = self._pipeline.run(
            cards, self._processes.identify(pids), self._cluster.view(), self._hami.slots
        )
        holdings = self._pipeline.holdings
        self._hami.in_use = "hami" in holdings.sharing.values()
        self._hami.wanted = frozenset(
            filter(None, (each.cache_directories for each in holdings.allocations))
        )
        return Snapshot(
            node=self.settings.node_name,
            taken_at=time.time(),
            driver_version=reading.driver_version,
            driver_released=self._driver.released,
            sources=self._statuses(),
            cards=usage,
            tenants=sum_by_tenant(usage),
        )

    def _complete(self, card: Card) -> Card:
        if not self._sees_processes:
            self._driver.health.fail(NO_HOST_PIDS, "processes")
            card = replace(card, processes=None)
        return self._dcgm.complete(card) if self._dcgm else card

    def _statuses(self) -> tuple[SourceStatus, ...]:
        sources = [] if self._driver.released else [self._driver.health]
        sources += self._cluster.kubelet.health, self._cluster.api.health
        if self._hami.in_use and self._hami.health.tried:
            sources.append(self._hami.health)
        if self._dcgm:
            sources.append(self._dcgm.health)
        return tuple(each.status() for each in sources)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
