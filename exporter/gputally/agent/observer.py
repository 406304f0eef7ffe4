"""All of a node's sources together: running them, reading them, and their health."""

import asyncio
import functools
from typing import NamedTuple

from msgspec.structs import replace

from gputally import sharing
from gputally.agent.settings import Settings
from gputally.clients import credentials
from gputally.model.allocation import Holdings
from gputally.model.hardware import Card, Process
from gputally.model.problems import Problem
from gputally.model.snapshot import SourceStatus
from gputally.sources.cluster import ClusterSource
from gputally.sources.dcgm import Dcgm
from gputally.sources.hami import HamiCaches
from gputally.sources.kubernetes.pods import Interest
from gputally.sources.nvml.driver import Driver
from gputally.sources.proc import NO_HOST_PIDS, ProcessTable

_API_GRACE_SECONDS = 300


class Observation(NamedTuple):
    driver_version: str = ""
    cards: tuple[Card, ...] = ()
    processes: dict[int, Process] = {}


class Observer:
    def __init__(self, settings: Settings) -> None:
        config, kubeconfig = settings.config, settings.kubeconfig
        self.driver = Driver(settings.nvml_library, settings.host_root)
        self.cluster = ClusterSource(
            settings.node_name,
            functools.partial(credentials.from_kubeconfig, kubeconfig)
            if kubeconfig
            else credentials.in_cluster,
            settings.kubelet_socket,
            interest=Interest(
                sharing.ANNOTATIONS | config.pod_annotations, sharing.VARIABLES, sharing.PINNED
            ),
            namespace_keys=config.namespace_keys,
            ignored_resources=config.resources.per_unit,
            retry_seconds=settings.interval / 2,  # so that it is back within two samples
        )
        self.hami = HamiCaches(settings.host_root, settings.slow_interval)
        self._dcgm = Dcgm(settings.dcgm_url, settings.slow_interval) if settings.dcgm_url else None
        self._processes = ProcessTable(settings.proc_root)
        self._sees_processes = self._processes.sees_the_node()
        self._in_kubernetes = bool(kubeconfig) or credentials.is_in_a_pod()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.cluster.run())
                tasks.create_task(self.hami.run())
                if self._dcgm:
                    tasks.create_task(self._dcgm.run())
        finally:
            await self.driver.close()

    async def observe(self) -> Observation:
        reading = await self.driver.read()
        self.cluster.tidy()
        cards = tuple(map(self._complete, reading.cards))
        pids = {each.pid for card in cards for each in card.processes or ()}
        return Observation(reading.driver_version, cards, self._processes.identify(pids))

    def follow(self, holdings: Holdings) -> None:
        """The allocations say which of HAMi's files are worth reading."""
        self.hami.in_use = "hami" in holdings.sharing.values()
        directories = (each.cache_directories for each in holdings.allocations)
        self.hami.wanted = frozenset(filter(None, directories))

    def statuses(self) -> tuple[SourceStatus, ...]:
        sources = [] if self.driver.released else [self.driver.health]
        sources += self.cluster.kubelet.health, self.cluster.api.health
        if self.hami.in_use and self.hami.health.tried:
            sources.append(self.hami.health)
        if self._dcgm:
            sources.append(self._dcgm.health)
        return tuple(each.status() for each in sources)

    def problems(self) -> tuple[Problem, ...]:
        return ()

    def why_misleading(self) -> str:
        """Most failures only leave figures absent, which misleads no one. These do more."""
        if not self._sees_processes:
            return NO_HOST_PIDS
        api = self.cluster.api.health
        if self._in_kubernetes and api.seconds_down() > _API_GRACE_SECONDS:
            return f"the list of pods is out of date: {api.status().problem}"
        return ""

    def _complete(self, card: Card) -> Card:
        if not self._sees_processes:
            self.driver.health.fail(NO_HOST_PIDS, "processes")
            card = replace(card, processes=None)
        return self._dcgm.complete(card) if self._dcgm else card
