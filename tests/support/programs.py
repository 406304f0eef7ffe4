"""Running the real programs that the tests use."""

import contextlib
import random
import shutil
import socket
import subprocess

import pytest

_CONDA = "micromamba create -p ~/.cache/gputally-tools -c conda-forge"
_KUBERNETES = f"{_CONDA} kubernetes-server kubernetes-node kubernetes-client kubernetes-helm etcd"
_INSTALL = {
    "promtool": "apt-get install prometheus",
    "prometheus-upstream": "bash .ci/install",
    "ip": "apt-get install iproute2",
    "busybox": "apt-get install busybox-static",
    **dict.fromkeys(("etcd", "kube-apiserver", "kubelet", "kubectl", "helm"), _KUBERNETES),
}


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            install = _INSTALL.get(program, f"apt-get install {program}")
            pytest.skip(f"{program} is missing; install it with: {install}")


def free_port():
    """Below the kernel's own range, so that no outgoing connection takes it in the meantime."""
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


@contextlib.contextmanager
def background(command, log, **options):
    with log.open("ab") as output:
        process = subprocess.Popen(
            [str(each) for each in command], stdout=output, stderr=output, **options
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
