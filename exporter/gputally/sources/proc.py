"""Who a PID is, from /proc. It never reads a command line or an environment."""

import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from gputally.clients.credentials import is_in_a_pod
from gputally.model.hardware import Process
from gputally.model.text import as_text
from gputally.sources import cgroup

_INNER_PID = re.compile(r"^NSpid:.*\t(\d+)$", re.MULTILINE)
_MAX_CGROUP_SHOWN = 512
_RECHECK_SECONDS = 30  # for PIDs that came full circle between two samples
_ALL_PIDS = range(2**32)


class ProcessTable:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._prefix = f"{root}/"
        self._known: dict[int, tuple[tuple[int, int], Process]] = {}
        self._last_pid: int | None = None
        self._recheck_at = 0.0

    def sees_the_node(self) -> bool:
        """False in a pod without hostPID, where NVML lists nothing and reports no error."""
        if not is_in_a_pod():
            return True
        try:
            own, first = (cgroup.parse(self._text(pid, "cgroup")) for pid in ("self", 1))
        except OSError:
            return True
        # PID 1 is this container, or its pod's sandbox.
        own_pods = {"", *(uid for uid, _ in own[1])}
        return not (first == own or (first[1] and first[1][-1][0] in own_pods))

    def identify(self, pids: Iterable[int], keep_others: bool = False) -> dict[int, Process]:
        """Those of `pids` that can be identified. All others are forgotten, unless kept."""
        known, handed_out = {}, _ALL_PIDS if keep_others else self._handed_out()
        for pid in pids:
            cached = self._known.get(pid)
            if cached and pid not in handed_out:
                known[pid] = cached
                continue
            try:
                # A new process gets a new directory, so one stat shows a reused PID.
                status = os.stat(f"{self._prefix}{pid}")  # noqa: PTH116 - the hottest loop
                stamp = status.st_ino, status.st_ctime_ns
                known[pid] = cached if cached and cached[0] == stamp else (stamp, self._read(pid))
            except FileNotFoundError:
                if cached and not (self._root / str(pid)).exists():
                    known[pid] = cached  # it ended since the driver listed it
            except OSError:
                continue
        self._known = self._known | known if keep_others else known
        return {pid: process for pid, (_, process) in known.items()}

    def _handed_out(self) -> range:
        """The PIDs that the kernel may have given to new processes since the last call."""
        earlier, now = self._last_pid, time.monotonic()
        try:
            self._last_pid = int(self._text("", "loadavg").split()[4])
        except (OSError, ValueError, IndexError):
            self._last_pid = None
        if earlier and self._last_pid and earlier <= self._last_pid and now < self._recheck_at:
            return range(earlier + 1, self._last_pid + 1)
        self._recheck_at = now + _RECHECK_SECONDS
        return _ALL_PIDS

    def _read(self, pid: int) -> Process:
        path, scopes = cgroup.parse(self._text(pid, "cgroup"))
        if not path:
            raise ProcessLookupError(pid)
        name = self._text(pid, "comm").removesuffix("\n")
        try:
            inner_pid = _INNER_PID.search(self._text(pid, "status"))
        except FileNotFoundError:
            inner_pid = None
        shown = as_text(name), as_text(path, _MAX_CGROUP_SHOWN)
        return Process(*shown, scopes, int(inner_pid[1]) if inner_pid else None)

    def _text(self, pid: int | str, name: str) -> str:
        return (self._root / str(pid) / name).read_bytes().decode(errors="replace")
