"""How much memory this container has left. Past its limit the kernel may kill the agent too."""

import contextlib
from pathlib import Path

# For cgroup v2 and v1: the mount, the file of the limit, and the uses that cannot be reclaimed.
_FORMS = {
    "": ("", "memory.max", ("anon", "shmem")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def free_bytes(
    cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")
) -> int | None:
    """None where no limit is known."""
    with contextlib.suppress(OSError):
        for line in own.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in _FORMS:
                mount, limit, uses = _FORMS[controllers]
                # A container sees its own cgroup at the mount, unless it is privileged.
                for directory in (cgroups / mount / path.lstrip("/"), cgroups / mount):
                    if (free := _free(directory, limit, uses)) is not None:
                        return free
    return None


def _free(directory: Path, limit: str, uses: tuple[str, ...]) -> int | None:
    try:
        counts = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
        return int((directory / limit).read_text()) - sum(int(counts.get(use, 0)) for use in uses)
    except (OSError, ValueError):  # "max" is no limit
        return None
