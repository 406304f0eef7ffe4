"""How long a month's bill takes, and in how much memory: python -m benchmarks.report [NODES...]

Each node has 8 cards and is sampled hourly. All 50 namespaces come to every node, twice a month
and for three days each time, so its tenants' series are retired and begin anew. Each size gets a
Prometheus of its own.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gputally.model.counters import USAGE_COUNTERS
from tests.chargeback.month import END, START
from tests.chargeback.stores import HOUR, Backfill
from tests.support.agent import GPUTALLY

NAMESPACES, CARDS, STAYS, STAY_HOURS = 50, 8, 2, 72
SHARE = 0.5  # of a card, for each namespace while it stays
HOURS = (END - START) // HOUR
BEGAN = START - HOUR + 17  # so that no sample falls on an edge of the month


def fill(store, number):
    """One node; returns how many series it has."""
    card = f'node="node-{number}",model="NVIDIA H100"'
    arrivals = [
        (stay * HOURS // (STAYS * NAMESPACES), (stay + number) % NAMESPACES)
        for stay in range(STAYS * NAMESPACES)
    ]
    for hour in range(HOURS + 2):
        lines, charged = [], 0
        for arrival, namespace in arrivals:
            seconds = SHARE * HOUR * min(STAY_HOURS, max(0, hour - arrival))
            charged += seconds
            if arrival < hour <= arrival + STAY_HOURS + 24:
                labels = f'{card},tenant="team-{namespace}",namespace="team-{namespace}"'
                labels += f',sharing="hami",since="{(BEGAN + arrival * HOUR) * 1000}"'
                values = zip(USAGE_COUNTERS, (1, 0.6, 1, 2**35, 400, 0.4, 0), strict=True)
                lines += [f"gputally_tenant_{n}_total{{{labels}}} {seconds * v}" for n, v in values]
        states = {"charged": charged / CARDS, "idle": hour * HOUR - charged / CARDS}
        for index in range(CARDS):
            labels = f'{card},gpu="{index}",gpu_uuid="GPU-{number}-{index}",since="{BEGAN * 1000}"'
            lines.append(f"gputally_gpu_energy_joules_total{{{labels}}} {hour * HOUR * 400}")
            lines += [
                f'gputally_gpu_seconds_total{{{labels},state="{state}"}} {states.get(state, 0)}'
                for state in ("charged", "other", "idle", "unknown")
            ]
        store.add(lines, BEGAN + hour * HOUR)
    return len(arrivals) * len(USAGE_COUNTERS) + CARDS * 5


def measure(url, nodes):
    """Seconds and peak MiB of one run, whose bill must add up to the hardware."""
    command = [*GPUTALLY, "report", f"--prometheus={url}", "--month=2025-07", "--price=2", "-ojson"]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        bill = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.monotonic() - began
    assert len(bill["rows"]) == NAMESPACES
    assert bill["grand_total"]["cost"] == nodes * CARDS * HOURS * 2
    return seconds, usage.ru_maxrss / 1024


def main(sizes):
    for nodes in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            store = Backfill(Path(scratch))
            series = sum(fill(store, number) for number in range(nodes))
            with store.serving() as server:
                seconds, mib = zip(*(measure(server.url, nodes) for _ in range(5)), strict=True)
        print(
            f"{nodes} nodes, {series:,} series, {store.samples:,} samples: "
            f"{statistics.median(seconds):.1f} s (the median of 5; at most {max(seconds):.1f}), "
            f"{max(mib):.0f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [10, 100])
