"""The activity of MIG instances through GPM, on Hopper and later."""

import time
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

import pynvml

from gputally.model.hardware import Engines
from gputally.sources.nvml.calls import CARD_GONE, OptionalCalls

_MIN_WINDOW_SECONDS = 0.11  # the driver wants samples more than 100 ms apart
# NVML's IDs of the metrics. An instance has few of the video engines, and refuses the others.
_GRAPHICS = (1,)
_ENCODERS = range(166, 170)
_DECODERS = range(30, 38)

# IDs are reused, so a GPU instance is known by its ID and its first compute instance's UUID.
GpuInstanceKey = tuple[int, str]


@dataclass
class _Window:
    start: Any
    end: Any
    started_at: float | None = None
    activity: Engines | None = None


class ActivityMeter:
    """The activity of the engines of one card's GPU instances, between one call and the next."""

    def __init__(self, card: Any) -> None:
        self._card = card
        self._calls = OptionalCalls()
        support = self._calls.ask(pynvml.nvmlGpmQueryDeviceSupport, card)
        self._supported = bool(support and support.isSupportedDevice)
        self._windows: dict[GpuInstanceKey, _Window] = {}
        self._metrics: Sequence[int] = (*_GRAPHICS, *_ENCODERS, *_DECODERS)
        self._query: Any = None

    def read(self, present: Set[GpuInstanceKey]) -> dict[int, Engines | None]:
        for key in self._windows.keys() - present:
            gone = self._windows.pop(key)
            pynvml.nvmlGpmSampleFree(gone.start)
            pynvml.nvmlGpmSampleFree(gone.end)
        if not self._supported:
            return {}
        return {key[0]: self._calls.ask(self._activity, key) for key in present}

    def _activity(self, key: GpuInstanceKey) -> Engines | None:
        if key not in self._windows:
            self._windows[key] = _Window(pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc())
        window, now = self._windows[key], time.monotonic()
        if window.started_at is not None and now - window.started_at < _MIN_WINDOW_SECONDS:
            return window.activity
        pynvml.nvmlGpmMigSampleGet(self._card, key[0], window.end)
        seeded, window.started_at, window.activity = window.started_at is not None, now, None
        window.start, window.end = window.end, window.start
        if seeded:
            window.activity = self._between(window.end, window.start)
        return window.activity

    def _between(self, earlier: Any, later: Any) -> Engines:
        if self._query is None:
            self._query = _query_of(self._metrics)
        query = self._query
        query.sample1, query.sample2 = earlier, later
        try:
            pynvml.nvmlGpmMetricsGet(query)
        except pynvml.NVMLError as error:
            if error.value in CARD_GONE or self._metrics == _GRAPHICS:
                raise
            self._metrics, self._query = _GRAPHICS, None  # an older driver may know no others
            return self._between(earlier, later)
        # A saturated engine can round to just over 100; NaN fails both comparisons.
        busy = {
            metric.metricId: min(1.0, float(metric.value) / 100)
            for metric in query.metrics[: query.numMetrics]
            if metric.nvmlReturn == pynvml.NVML_SUCCESS and 0 <= metric.value <= 101
        }
        return Engines(*(_mean(busy, kind) for kind in (_GRAPHICS, _ENCODERS, _DECODERS)))


def _query_of(metrics: Sequence[int]) -> Any:
    query = pynvml.c_nvmlGpmMetricsGet_t()
    query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(metrics)
    for metric, number in zip(query.metrics, metrics, strict=False):
        metric.metricId = number
    return query


def _mean(busy: dict[int, float], engines: Sequence[int]) -> float | None:
    known = [busy[engine] for engine in engines if engine in busy]
    return sum(known) / len(known) if known else None
