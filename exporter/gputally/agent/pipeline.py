"""From one sample's observations to each card's usage, redoing only what has changed."""

from collections import defaultdict
from collections.abc import Mapping

from gputally import sharing
from gputally.agent.settings import Config
from gputally.attribution.cards import Attributor, HamiCounts
from gputally.attribution.claimants import Observed
from gputally.attribution.owners import PodIndex
from gputally.model.allocation import Holdings
from gputally.model.cluster import Cluster
from gputally.model.hardware import Card, Device, Process
from gputally.model.snapshot import CardUsage
from gputally.sharing.facts import Facts


class Pipeline:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._facts = Facts(Cluster(), (), config.resources)
        self._index = PodIndex(self._facts.cluster)
        self._observed = Observed({}, {})
        self.holdings = Holdings()
        self._attributor = Attributor(self._facts.cluster, self.holdings, config)

    def run(
        self,
        cards: tuple[Card, ...],
        processes: Mapping[int, Process],
        cluster: Cluster,
        hami: HamiCounts,
    ) -> tuple[CardUsage, ...]:
        cluster_changed = cluster is not self._facts.cluster
        if cluster_changed:
            self._index = PodIndex(cluster)
        if cluster_changed or processes != self._observed.processes:
            located = ((pid, self._index.locate(each)) for pid, each in processes.items())
            self._observed = Observed(processes, {pid: place for pid, place in located if place})
        layouts, in_use = tuple(card.layout() for card in cards), self._in_use(cards)
        if cluster_changed or (layouts, in_use) != (self._facts.cards, self._facts.in_use):
            self._facts = Facts(cluster, layouts, self._config.resources, in_use)
            self.holdings = sharing.holdings(self._facts)
            self._attributor = Attributor(cluster, self.holdings, self._config)
        return tuple(self._attributor.attribute(card, self._observed, hami) for card in cards)

    def _in_use(self, cards: tuple[Card, ...]) -> dict[str, frozenset[Device]]:
        places = self._observed.places
        devices = defaultdict(set)
        for card in cards:
            for uid, mig_uuid in {
                (places[each.pid].pod.uid, each.mig_uuid)
                for each in card.processes or ()
                if each.pid in places
            }:
                devices[uid].add(Device(card.uuid, mig_uuid))
        return {uid: frozenset(each) for uid, each in devices.items()}
