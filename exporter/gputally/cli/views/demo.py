"""The view of `gputally demo`: `top -A`, and what to try next."""

from collections.abc import Sequence

from rich.text import Text

from gputally.cli.views import top
from gputally.cli.views.terminal import Terminal
from gputally.fleet.selection import Selection, select
from gputally.model.snapshot import Snapshot

BANNER = Text.assemble(
    ("SIMULATED", "bold"), ": the agent is real; its GPUs, pods and cluster are not."
)
_SECONDS_A_NODE = 8


def frame(
    snapshots: Sequence[Snapshot], url: str, terminal: Terminal, seconds: float
) -> tuple[list[Text], list[Text]]:
    """The table and its footer. In a window too short for all, the nodes take turns."""
    everything, screen = Selection(), terminal.screen
    rows = select(snapshots, everything)
    body = top.lines(rows, everything, screen)
    footer = [
        *top.legend(rows, everything, screen),
        Text(f"Serving {url}/ and {url}/metrics"),
        Text(f"Try: gputally explain POD --agent {url}   Ctrl-C stops."),
    ]
    if terminal.is_live and len(snapshots) > 1 and len(body) + len(footer) + 2 > terminal.height:
        turn = int(seconds // _SECONDS_A_NODE) % len(snapshots)
        body = top.lines(select([snapshots[turn]], everything), everything, screen)
        body[min(1, len(body) - 1)].append(f"  (node {turn + 1} of {len(snapshots)})", "dim")
    return body, footer
