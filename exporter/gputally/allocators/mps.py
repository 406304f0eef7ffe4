"""The limits that MPS puts on each process of a client: the daemon's, or its own if lower."""

import re
from collections.abc import Mapping

THREADS = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
MEMORY = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
VARIABLES = frozenset({THREADS, MEMORY})

_PERCENT = re.compile(r"[0-9]{1,3}(\.[0-9]{1,9})?")
_SIZE = re.compile(r"([0-9]{1,15})\s*([KMGT])i?B?", re.IGNORECASE | re.ASCII)


def compute_limit(env: Mapping[str, str], daemon_percent: float) -> float:
    own = _PERCENT.fullmatch(env.get(THREADS, "").strip())
    return min(daemon_percent, (float(own[0]) if own else 0) or 100) / 100


def memory_limit(env: Mapping[str, str], daemon: int | None, ordinal: int, uuid: str) -> int | None:
    """`ordinal` is the device's number inside the container."""
    limits = [] if daemon is None else [daemon]
    for entry in env.get(MEMORY, "").split(","):
        device, _, size = (part.strip() for part in entry.partition("="))
        if device in (str(ordinal), uuid) and (match := _SIZE.fullmatch(size)) and int(match[1]):
            limits.append(int(match[1]) * 1024 ** ("KMGT".index(match[2].upper()) + 1))
    return min(limits, default=None)
