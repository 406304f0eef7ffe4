"""Snapshots in Prometheus's text format."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from gputally.agent.catalogue import GROUPS, PREFIX
from gputally.model.snapshot import Snapshot

# With honor_labels, an empty label keeps the scraper from filling in the agent's own pod.
_NO_POD = {"namespace": "", "pod": "", "container": ""}


class _Snapshots(Collector):
    def __init__(self, snapshots: Sequence[Snapshot]) -> None:
        self._snapshots = snapshots

    def collect(self) -> Iterator[Metric]:
        for group in GROUPS:
            subjects = [
                (_NO_POD | {"node": snapshot.node} | labels, subject)
                for snapshot in self._snapshots
                for labels, subject in group.subjects(snapshot)
            ]
            for declared in group.metrics:
                name = PREFIX + declared.name
                family = Metric(name.removesuffix("_total"), declared.help, declared.type)
                for labels, subject in subjects:
                    for more, value in declared.samples(subject):
                        if value is not None:
                            family.add_sample(name, labels | more, value)
                if family.samples:
                    yield family


def render(snapshots: Sequence[Snapshot]) -> bytes:
    return generate_latest(_Snapshots(snapshots))
