class CounterWatch:
    """Fed scrapes, it fails if a counter ever falls, and adds up each series' last value."""

    def __init__(self):
        self._last = {}

    def feed(self, metrics):
        for each in metrics.samples:
            if "since" in each.labels:
                key = each.name, frozenset(each.labels.items())
                assert each.value >= self._last.get(key, 0), each
                self._last[key] = each.value
        return metrics

    def total(self, name, **labels):
        return sum(
            value
            for (series, found), value in self._last.items()
            if series == f"gputally_{name}" and labels.items() <= found
        )
