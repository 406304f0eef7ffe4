"""How long `sharing suggest` takes, start to end: python -m benchmarks.suggest [NODES]

A real API server holds the nodes, each with 8 H100s and a pod on every card, and half as many
pending pods as nodes. A real Prometheus holds a week of their figures, one every five minutes.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.chargeback.stores import DAY, HOUR, Backfill
from tests.reconfigure.world import Admin
from tests.support.agent import GPUTALLY
from tests.support.apiserver import RealApiServer

CARDS, MODEL, MEMORY = 8, "NVIDIA H100 80GB HBM3", 80 * 2**30


def add_pod(api, name, node):
    container = {"name": "main", "image": "job", "resources": {"limits": {"nvidia.com/gpu": 1}}}
    pod = {"metadata": {"name": name}, "spec": {"containers": [container], "nodeName": node}}
    return api("POST", "/api/v1/namespaces/default/pods", pod)["metadata"]["uid"]


def add_node(api, name, chance):
    """Returns its lines of /metrics."""
    labels = {"nvidia.com/gpu.product": MODEL.replace(" ", "-"), "nvidia.com/gpu.count": str(CARDS)}
    api("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}})
    for gpu in range(CARDS):
        card, pod = f'node="{name}",gpu_uuid="GPU-{name}-{gpu}"', f"job-{name}-{gpu}"
        own = f'{card},namespace="default",uid="{add_pod(api, pod, name)}",container="main"'
        yield f'gputally_gpu_info{{{card},model="{MODEL}"}} 1'
        yield f"gputally_gpu_memory_total_bytes{{{card}}} {MEMORY}"
        yield f'gputally_container_info{{{own},workload_kind="Pod",workload="{pod}"}} 1'
        yield f"gputally_container_allocated_ratio{{{own}}} 1"
        yield f"gputally_container_memory_used_bytes{{{own}}} {chance.random() ** 3 * MEMORY}"
        yield f"gputally_container_compute_ratio{{{own}}} {chance.random() ** 3}"


def main(nodes):
    with tempfile.TemporaryDirectory() as scratch, RealApiServer(Path(scratch)) as cluster:
        api, chance, now = Admin(cluster), random.Random(1), int(time.time())
        lines = [line for n in range(nodes) for line in add_node(api, f"node-{n}", chance)]
        for number in range(nodes // 2):
            add_pod(api, f"waiting-{number}", None)
        store = Backfill(Path(scratch, "store"))
        for at in range(now - 7 * DAY, now + HOUR, 300):
            store.add(lines, at)
        with store.serving() as server:
            flags = f"--prometheus={server.url}", f"--kubeconfig={cluster.kubeconfig}", "-ojson"
            seconds = []
            for _ in range(5):
                began = time.monotonic()
                output = subprocess.check_output([*GPUTALLY, "sharing", "suggest", *flags])
                seconds.append(time.monotonic() - began)
    found = json.loads(output)
    assert len(found["workloads"]) == nodes * CARDS + nodes // 2
    print(
        f"{nodes} nodes, {store.samples:,} samples: {statistics.median(seconds):.1f} s (the median "
        f"of 5; at most {max(seconds):.1f}); frees {found['gpus_freed']} of {nodes * CARDS} GPUs"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
