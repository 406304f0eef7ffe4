"""Who a PID is, from /proc. It never reads a command line or an environment."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from gputally.clients.credentials import is_in_a_pod
from gputally.model.hardware import Process
from gputally.model.text import as_text
from gputally.sources import cgroup

_INNER_PID = re.compile(r"^NSpid:.*\t(\d+)$", re.MULTILINE)
_MAX_CGROUP_SHOWN = 512


class ProcessTable:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._prefix = f"{root}/"
        self._known: dict[int, tuple[tuple[int, int], Process]] = {}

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
        known = {}
        for pid in pids:
            cached = self._known.get(pid)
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
