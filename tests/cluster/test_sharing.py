"""A change of layout on the real kubelet, scheduler and DaemonSet controller."""

import subprocess

import pytest
import yaml

from gputally.simulator.hardware import GIB
from tests.reconfigure import daemons, installs
from tests.reconfigure.installs import N
from tests.support.agent import GPUTALLY
from tests.support.programs import background
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.timeout(900)]

NAMESPACE = "gpu-operator"
CONFIG, STATE = f"{N}mig.config", f"{N}mig.config.state"
PRESENT = """\
version: v1
mig-configs:
  all-disabled: [{devices: all, mig-enabled: false}]
  present:
    - {devices: [0, 2], mig-enabled: false}
    - {devices: [1], mig-enabled: true, mig-devices: {1g.10gb: 2, 3g.40gb: 1}}
"""


class Operator:
    """NVIDIA's pods are real ones that sleep. This does their work, from what they have mounted."""

    def __init__(self, cluster):
        self._cluster, self._gpus, self._seen = cluster, cluster.gpus, None

    def install(self):
        def daemon_set(app, config_map=""):
            selector, env = {f"{N}gpu.present": "true"}, {"MIG_STRATEGY": "mixed"}
            made = installs.daemon_set(
                app, {"app": app}, selector, config_map, env, "localhost/busybox:1"
            )
            made["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 0
            return made

        configs = {
            "kind": "ConfigMap",
            "metadata": {"name": "mig"},
            "data": {"config.yaml": PRESENT},
        }
        objects = [configs | {"apiVersion": "v1"}, daemon_set("nvidia-mig-manager", "mig")]
        objects.append(daemon_set("nvidia-device-plugin-daemonset"))
        for manifest in objects:
            manifest["metadata"]["namespace"] = NAMESPACE
        self._cluster.kubectl("create", "namespace", NAMESPACE)
        self._cluster.apply(*objects)
        self._cluster.patch(
            labels={CONFIG: "present"}, annotations=dict.fromkeys(self._gpus.hami_annotations())
        )
        self._advertise()
        eventually(lambda: self.work() or bool(self._seen))

    def remove(self):
        self._cluster.kubectl("delete", "daemonsets,pods", "--all", "--now", f"-n{NAMESPACE}")

    def work(self):
        """mig-manager acts when its pod starts, and when the label changes."""
        pods = self._cluster.get("pods", f"-n{NAMESPACE}", "-lapp=nvidia-mig-manager")["items"]
        name = self._cluster.get("node", self._cluster.name)["metadata"]["labels"][CONFIG]
        for pod in pods:
            uid = pod["metadata"]["uid"]
            if pod["status"]["phase"] == "Running" and self._seen != (uid, name):
                volume = f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~configmap/config"
                self._reconfigure(self._cluster.path(f"{volume}/config.yaml").read_text(), name)
                self._seen = uid, name

    def _reconfigure(self, text, name):
        cards = self._gpus.cards
        entries = yaml.safe_load(text)["mig-configs"].get(name)
        wanted = entries and daemons.layouts_in(entries, cards)
        if wanted and wanted != [daemons.layout_of(card) for card in cards]:
            self._cluster.patch(labels={STATE: "pending"})
            eventually(lambda: not self._gpus.driver_is_open())
            for card, layout in zip(cards, wanted, strict=True):
                daemons.set_layout(card, layout)
            self._gpus.publish()
            self._advertise()
        self._cluster.patch(labels={STATE: "success" if wanted else "failed"})

    def _advertise(self):
        whole = [card.uuid for card in self._gpus.cards if not card.mig_enabled]
        self._gpus.advertise({f"{N}gpu": whole} | self._gpus.mig_resources())


def test_a_node_is_resliced_and_the_agent_reports_the_new_instances(cluster, stack, tmp_path):
    operator = Operator(cluster)
    stack.callback(operator.remove)
    operator.install()
    job = cluster.create_pod("research", "train", {f"{N}mig-3g.40gb": 1})
    job.use(GIB)
    waiting = cluster.create_pod("speech", "infer", {f"{N}mig-2g.20gb": 1})
    cluster.agent().expect("pod", "container_memory_used_bytes", {"train": GIB})

    flags = "gpu-1", "--mode=mig", "--layout=0=7x1g.10gb", "--layout=1=2x2g.20gb,1x3g.40gb"
    command = [*GPUTALLY, "sharing", "apply", *flags, "--yes", "--evict", "--poll=200ms"]
    log = tmp_path / "log"
    with background(command, log, env=cluster.environment, stdin=subprocess.DEVNULL) as run:
        eventually(lambda: "evicted pod research/train" in log.read_text() or run.poll())
        job.stop_using()
        eventually(lambda: operator.work() or run.poll() is not None, seconds=180)
    assert run.returncode == 0, log.read_text()
    assert "no agent is heard" not in log.read_text()

    sizes = {"1g.10gb": 1, "2g.20gb": 4 / 7, "3g.40gb": 3 / 7}
    cluster.agent().expect("mig_profile", "mig_size_ratio", sizes)
    waiting.use(2 * GIB)
    cluster.agent().expect("pod", "container_allocated_ratio", {"infer": 2 / 7})
    assert "SharingApplied" in cluster.kubectl("describe", "node", cluster.name)
    assert cluster.gputally("sharing", "status").stdout.startswith("gpu-1: ok (nvidia plugin)")
