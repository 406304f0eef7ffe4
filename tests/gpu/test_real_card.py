"""`make test-gpu`: known loads on a real, otherwise idle card, compared with nvidia-smi."""

import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from gputally.simulator.allocators import DevicePlugin
from gputally.simulator.hardware import A100, MIB
from gputally.simulator.pods import SimPod
from tests.support.programs import background
from tests.support.waiting import eventually

pytestmark = pytest.mark.gpu

LOADS = {"busy": (1024, 0.5), "idle": (512, 0)}  # MiB, share of the time


def smi(query):
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    return [line.split(", ") for line in output.splitlines()]


@pytest.fixture
def card():
    cards = smi("--query-gpu=uuid,mig.mode.current") if shutil.which("nvidia-smi") else []
    whole = [row[0] for row in cards if row[0].startswith("GPU-") and row[1] != "Enabled"]
    if not whole:
        pytest.skip("needs an NVIDIA card with MIG off, and nvidia-smi")
    return whole[0]


def test_the_agent_agrees_with_nvidia_smi(card, make_node, start_agent, stack, tmp_path):
    """The driver and the processes are real. The pods that they are said to be in are not."""
    node = make_node(A100)
    node.cards[0].uuid = card
    plugin, pids = DevicePlugin(node, replicas=4), {}
    for name, (mib, busy) in LOADS.items():
        command = [sys.executable, Path(__file__).with_name("load.py"), mib, busy]
        log, env = tmp_path / f"{name}.log", os.environ | {"CUDA_VISIBLE_DEVICES": card}
        pids[name] = stack.enter_context(background(command, log, env=env)).pid
        assert eventually(log.read_text) == "ready\n"
        node.start_process(plugin.give(SimPod("team", name), node.cards[0]), 0, pid=pids[name])
    listed = {int(pid): mib for pid, mib in smi("--query-compute-apps=pid,used_memory")}
    if not set(pids.values()) <= listed.keys():
        pytest.skip("the driver reports the PIDs of another namespace; run with the host's PIDs")

    agent = start_agent(node, interval=2, nvml_library="", host_root=Path("/"))
    agent.settled()
    scrapes = list(agent.samples(15))
    metrics, own = scrapes[-1], {"gpu_uuid": card}
    cards = {uuid: rest for uuid, *rest in smi("--query-gpu=uuid,memory.total,memory.used")}
    total, used = map(int, cards[card])
    assert metrics.value("gpu_memory_total_bytes", **own) / MIB == pytest.approx(total, abs=1)
    assert metrics.value("gpu_memory_used_bytes", **own) / MIB == pytest.approx(used, abs=2)
    for name, (mib, busy) in LOADS.items():
        memory = metrics.value("container_memory_used_bytes", pod=name) / MIB
        assert mib <= memory == pytest.approx(int(listed[pids[name]]), abs=1)
        compute = [each.value("container_compute_ratio", pod=name) for each in scrapes]
        assert statistics.mean(compute) == pytest.approx(busy, abs=0.15)
