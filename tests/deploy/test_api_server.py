"""A real API server accepts everything that is shipped, with strict field validation."""

import json
import subprocess

import pytest

from tests.deploy.chart import DEPLOY, EXAMPLES, render, stand_in_definitions
from tests.support.programs import require
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("deploy")

_SUBJECTS = [{"kind": "Group", "name": "ml"}]
EVERYTHING = {
    "image": {"repository": "registry:5000/a/gputally", "tag": 7, "digest": "sha256:" + "0" * 64},
    "imagePullSecrets": [{"name": "registry"}],
    "config": {"tenants": [{"namespace_label": "team"}]},
    "dcgmUrl": "http://$(NODE_IP):9400",
    "web": {"tlsSecret": "tls", "config": {"basic_auth_users": {"ops": "$2y$10$x"}}},
    "priorityClassName": "system-node-critical",
    "podLabels": {"a": "1"},
    "updateStrategy": {"type": "OnDelete"},
    "extraArgs": ["--interval=1s"],
    "serviceAccount": {"name": "agent", "annotations": {"a": "b"}},
    "serviceMonitor": {"enabled": True},
    "networkPolicy": {"enabled": True},
    "dashboards": {"enabled": True},
    "prometheusRule": {"enabled": True},
    "viewer": {"subjects": _SUBJECTS},
    "sharing": {"createRole": True, "subjects": _SUBJECTS},
    "archive": {"enabled": True, "prometheusUrl": "http://prometheus.monitoring:9090"},
}


@pytest.fixture(scope="module")
def apply(apiserver, tmp_path_factory):
    require("kubectl")
    cache = tmp_path_factory.mktemp("kubectl")
    kubectl = ["kubectl", f"--kubeconfig={apiserver.kubeconfig}", f"--cache-dir={cache}"]

    def apply(*flags, objects=()):
        """The objects as the server completed them. A warning fails too."""
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        command = [*kubectl, "apply", "--server-side", "--validate=strict", "-ojson", *flags]
        done = subprocess.run(command, input=listing, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout).get("items")

    apply("-f-", objects=stand_in_definitions())
    apply(f"--filename={DEPLOY}/kustomize/namespace.yaml")
    for group, count in {"monitoring.coreos.com": 3, "security.openshift.io": 1}.items():
        path = f"/apis/{group}/v1"
        eventually(lambda p=path, n=count: len(apiserver.request("GET", p)["resources"]) == n)
    return apply


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_values_file(example, apply):
    objects = render(example, namespace="gputally", podMonitor={"enabled": True})
    assert len(apply("--dry-run=server", "-f-", objects=objects)) == len(objects)


@pytest.mark.parametrize("release", ["no", "x" * 53])
def test_everything_at_once_under_any_name(release, apply):
    objects = render(*EXAMPLES, release=release, namespace="gputally", **EVERYTHING)
    assert len(apply("--dry-run=server", "-f-", objects=objects)) == len(objects)


def test_kustomize(apply):
    objects = apply("--dry-run=server", f"--kustomize={DEPLOY}/kustomize")
    (daemonset,) = (each for each in objects if each["kind"] == "DaemonSet")
    (container,) = daemonset["spec"]["template"]["spec"]["containers"]
    assert container["image"].startswith("registry.example.com/gputally:")
