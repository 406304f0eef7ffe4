import asyncio
import contextlib
import logging
import time
from typing import TYPE_CHECKING

import click

from gputally.agent.settings import Settings
from gputally.cli.params import Address, Listen
from gputally.cli.running import quieten_grpc, run_until_signal
from gputally.model.snapshot import Snapshot

if TYPE_CHECKING:
    from gputally.simulator.node import SimNode

SCENARIOS = ("time-slicing", "mps", "mig", "hami")
_PATIENCE_SECONDS = 30


@click.command("demo")
@click.option("--scenario", type=click.Choice(SCENARIOS), help="One node instead of all four.")
@click.option(
    "--listen",
    type=Listen(),
    default="127.0.0.1:10180",
    show_default=True,
    help="The address of the page and of /metrics.",
)
def command(scenario: str | None, listen: Address) -> None:
    """Run the real agent on simulated nodes. Needs no GPU, cluster or root."""
    quieten_grpc()
    run_until_signal(_demo([scenario] if scenario else list(SCENARIOS), listen), logging.WARNING)


def settings_for(node: "SimNode", interval: float = 1.0) -> Settings:
    """What `gputally serve` would be given on that node."""
    needs_dcgm = any(card.mig_enabled and not card.gpm for card in node.cards)
    return Settings(
        node_name=node.name,
        interval=interval,
        kubeconfig=node.kubeconfig,
        kubelet_socket=node.kubelet_socket,
        proc_root=node.proc_root,
        host_root=node.host_root,
        nvml_library=node.nvml_library,
        state_dir=node.root / "state",
        dcgm_url=node.dcgm.url if needs_dcgm else "",
    )


async def _demo(names: list[str], listen: Address) -> None:
    from gputally.agent.loop import Agent
    from gputally.agent.server import serving
    from gputally.cli.views import demo as view
    from gputally.cli.views.terminal import Terminal
    from gputally.simulator.scenarios import Scenario

    terminal = Terminal()
    terminal.print([view.BANNER])
    with contextlib.ExitStack() as stack:
        scenarios = [stack.enter_context(Scenario(name)) for name in names]
        agents = [Agent(settings_for(each.node)) for each in scenarios]
        async with serving(agents, *listen) as port:
            host = f"[{listen.host}]" if ":" in listen.host else listen.host or "localhost"
            show = stack.enter_context(terminal.frames())
            began, shown_at = time.monotonic(), None
            while True:
                await asyncio.sleep(0.5)
                now, snapshots = time.monotonic(), [each.snapshot() for each in agents]
                ready = all(map(_is_complete, snapshots)) or now - began > _PATIENCE_SECONDS
                if shown_at is None and ready:
                    shown_at = now
                # A pipe gets one frame, so that a demo left running does not fill a log.
                if shown_at is not None and (shown_at == now or terminal.is_live):
                    show(*view.frame(snapshots, f"http://{host}:{port}", terminal, now - shown_at))
                for each in scenarios:
                    each.advance(now - began)


def _is_complete(snapshot: Snapshot) -> bool:
    containers = [each for card in snapshot.cards for each in card.containers]
    figures = [(each.allocated_ratio, each.compute_ratio) for each in containers]
    return bool(figures) and all(None not in pair for pair in figures)
