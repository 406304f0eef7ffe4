"""A run may die at any moment, and another may start while it lives."""

import asyncio
import contextlib
import itertools
import subprocess
import types

import pytest

from gputally.clients.kubernetes import Api
from gputally.reconfigure.apply import journal
from tests.reconfigure.installs import N
from tests.reconfigure.user import QUICKLY
from tests.support.agent import GPUTALLY
from tests.support.programs import background
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("control-kills")

IN_MPS = [None, None], {f"{N}gpu": 4}, True
TO_MIG = "apply gpu-1 --mode mig --layout all=2x3g.40gb"
IN_MIG = [["3g.40gb"] * 2] * 2, {f"{N}mig-3g.40gb": 4}, False


class Killed(BaseException):
    """Nothing catches it, so that as after SIGKILL nothing more is written."""


@pytest.fixture
def dies_after(sharing, monkeypatch):
    """dies_after(n, command): whether the command got as far as its nth write."""
    send = Api._send

    def run(count, command):
        writes = itertools.count(1)

        async def mortal(api, method, path, *body, **options):
            answer = await send(api, method, path, *body, **options)
            changes = method != "GET" and not path.endswith(("reviews", "events"))
            if changes and next(writes) == count:
                raise Killed
            return answer

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(Api, "_send", mortal)
            # Without heartbeats, the nth write is the same one in every run.
            patch.setattr(journal.Journal, "renew", lambda _: asyncio.sleep(0))
            sharing(command, expect=None)
            return False
        return True

    return run


@pytest.mark.parametrize("resumes", [True, False], ids=["then a rerun", "then a rollback"])
def test_a_kill_after_each_write_of_a_change(world, sharing, dies_after, resumes):
    world.install_operator()
    node = world.add_node(config="mps")
    for count in itertools.count(1):
        command = f"{TO_MIG} --replicas {count + 1}"  # so that each run must add a config
        if not dies_after(count, command):
            break
        if resumes:
            sharing(command)
            wanted = IN_MIG[0], {f"{N}mig-3g.40gb": 4 * (count + 1)}, False
            assert (node.truth, node.cordoned) == (wanted, False), count
        sharing("rollback gpu-1")
        assert (node.truth, node.cordoned) == (IN_MPS, False), count
    assert count > 12


def test_a_kill_after_each_write_of_a_rollback(world, sharing, dies_after):
    world.install_operator()
    node = world.add_node(config="mps")
    for count in itertools.count(1):
        sharing(TO_MIG)
        if not dies_after(count, "rollback gpu-1"):
            break
        sharing("rollback gpu-1")
        assert (node.truth, node.cordoned) == (IN_MPS, False), count
    assert count > 8


def test_a_kill_after_each_write_under_hami(world, sharing, dies_after):
    world.install_vgpu("hami")
    node = world.add_node(plugin="hami")
    for count in itertools.count(1):
        command = f"apply gpu-1 --mode hami --split-count {count}"
        if not dies_after(count, command):
            break
        sharing(command)
        assert (node.offered, node.cordoned) == ({f"{N}gpu": 2 * count}, False), count
    assert count > 6


def test_a_second_run_is_refused_while_the_first_lives_and_takes_over_once_it_is_killed(
    world, sharing, node, tmp_path, monkeypatch
):
    world.add_pod("train-1", "gpu-1", {f"{N}gpu": 1})
    flags = *QUICKLY, f"--kubeconfig={sharing.kubeconfig}", "--drain-timeout=5m"
    command = [*GPUTALLY, "sharing", *TO_MIG.split(), *flags]
    with background(command, tmp_path / "log", stdin=subprocess.DEVNULL):
        eventually(lambda: node.cordoned)
        # It waits for a heartbeat however slow the machine is.
        stopped_clock = types.SimpleNamespace(**vars(journal.time) | {"monotonic": lambda: 0})
        with monkeypatch.context() as patch:
            patch.setattr(journal, "time", stopped_clock)
            for second in (TO_MIG, "rollback gpu-1"):
                assert "is changing it; wait" in sharing(second, expect=1).text
    world.set_phase("train-1", "Succeeded")
    assert "is still at work" in sharing(TO_MIG).text
    assert (node.truth, node.cordoned) == (IN_MIG, False)
