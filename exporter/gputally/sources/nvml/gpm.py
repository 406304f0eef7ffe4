"""The activity of MIG instances through GPM, on Hopper and later."""

import time
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import pynvml

from gputally.sources.nvml.calls import OptionalCalls

_MIN_WINDOW_SECONDS = 0.11  # the driver wants samples more than 100 ms apart

# IDs are reused, so a GPU instance is known by its ID and its first compute instance's UUID.
GpuInstanceKey = tuple[int, str]


@dataclass
class _Window:
    start: Any
    end: Any
    started_at: float | None = None
    activity: float | None = None


class ActivityMeter:
    """Graphics-engine activity of one card's GPU instances, between one call and the next."""

    def __init__(self, card: Any) -> None:
        self._card = card
        self._calls = OptionalCalls()
        support = self._calls.ask(pynvml.nvmlGpmQueryDeviceSupport, card)
        self._supported = bool(support and support.isSupportedDevice)
        self._windows: dict[GpuInstanceKey, _Window] = {}

    def read(self, present: Set[GpuInstanceKey]) -> dict[int, float | None]:
        for key in self._windows.keys() - present:
            gone = self._windows.pop(key)
            pynvml.nvmlGpmSampleFree(gone.start)
            pynvml.nvmlGpmSampleFree(gone.end)
        if not self._supported:
            return {}
        return {key[0]: self._calls.ask(self._activity, key) for key in present}

    def _activity(self, key: GpuInstanceKey) -> float | None:
        if key not in self._windows:
            self._windows[key] = _Window(pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc())
        window, now = self._windows[key], time.monotonic()
        if window.started_at is not None and now - window.started_at < _MIN_WINDOW_SECONDS:
            return window.activity
        pynvml.nvmlGpmMigSampleGet(self._card, key[0], window.end)
        seeded, window.started_at, window.activity = window.started_at is not None, now, None
        window.start, window.end = window.end, window.start
        if seeded:
            window.activity = _activity_between(window.end, window.start)
        return window.activity


def _activity_between(earlier: Any, later: Any) -> float | None:
    query = pynvml.c_nvmlGpmMetricsGet_t()
    query.version = pynvml.NVML_GPM_METRICS_GET_VERSION
    query.numMetrics = 1
    query.sample1, query.sample2 = earlier, later
    metric = query.metrics[0]
    metric.metricId = pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL
    pynvml.nvmlGpmMetricsGet(query)
    # A saturated instance can round to just over 100; NaN fails both comparisons.
    if metric.nvmlReturn == pynvml.NVML_SUCCESS and 0 <= metric.value <= 101:
        return min(1.0, float(metric.value) / 100)
    return None
