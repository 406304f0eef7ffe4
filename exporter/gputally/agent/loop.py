"""The agent: it runs the sources, takes a sample each interval, and keeps the latest snapshot."""

import asyncio
import functools
import time

from msgspec.structs import replace

from gputally import sharing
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
        self._pipeline = Pipeline(config)
        self._snapshot = Snapshot(settings.node_name, sources=self._statuses())
        self._sampled_at = time.monotonic()

    def snapshot(self) -> Snapshot:
        """The latest sample, or one without figures if sampling has stalled."""
        if time.monotonic() - self._sampled_at > 2 * self.settings.interval + DEADLINE_SECONDS + 1:
            return replace(self._snapshot, cards=(), tenants=())
        return self._snapshot

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._cluster.run())
                tasks.create_task(self._hami.run())
                if self._dcgm:
                    tasks.create_task(self._dcgm.run())
                await self._sample_for_ever()
        finally:
            await self._driver.close()

    async def _sample_for_ever(self) -> None:
        interval = self.settings.interval
        while True:
            began = time.monotonic()
            self._snapshot = await self._sample()
            self._sampled_at = time.monotonic()
            # The first samples come sooner, so that pods show as soon as the cluster has answered.
            starting = not (self._cluster.api.tried and self._cluster.kubelet.health.tried)
            pause = min(interval, 1.0) if starting else interval
            await asyncio.sleep(max(0.01, began + pause - time.monotonic()))

    async def _sample(self) -> Snapshot:
        reading = await self._driver.read()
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
        sources = [self._driver.health, self._cluster.kubelet.health, self._cluster.api.health]
        if self._hami.in_use and self._hami.health.tried:
            sources.append(self._hami.health)
        if self._dcgm:
            sources.append(self._dcgm.health)
        return tuple(each.status() for each in sources)
