"""`make test-gpu`: `gputally selftest` on a real card that nothing else uses."""

import ctypes
import subprocess

import pytest

from tests.support.agent import GPUTALLY

pytestmark = pytest.mark.gpu


def test_the_selftest_passes():
    try:
        has_a_card = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        has_a_card = False
    if not has_a_card:
        pytest.skip("needs an NVIDIA card")
    assert subprocess.run([*GPUTALLY, "selftest"]).returncode == 0
