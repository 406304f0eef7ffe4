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
    help="The address of /metrics.",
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
    from rich.console import Console

    from gputally.agent.loop import Agent
    from gputally.agent.server import serving
    from gputally.cli.pod_table import pod_table
    from gputally.simulator.scenarios import Scenario

    console = Console(highlight=False)
    console.print("[bold]SIMULATED[/]: the agent is real; its GPUs, pods and cluster are not.")
    with contextlib.ExitStack() as stack:
        scenarios = [stack.enter_context(Scenario(name)) for name in names]
        agents = [Agent(settings_for(each.node)) for each in scenarios]
        async with serving(agents, *listen) as port:
            began, shown = time.monotonic(), False
            while True:
                await asyncio.sleep(0.5)
                elapsed, snapshots = time.monotonic() - began, [each.snapshot() for each in agents]
                if not shown and (all(map(_is_complete, snapshots)) or elapsed > _PATIENCE_SECONDS):
                    shown = True
                    for snapshot in snapshots:
                        console.print("", pod_table(snapshot))
                    host = f"[{listen.host}]" if ":" in listen.host else listen.host or "localhost"
                    console.print(
                        f"\nServing http://{host}:{port}/metrics until Ctrl-C.", markup=False
                    )
                for each in scenarios:
                    each.advance(elapsed)


def _is_complete(snapshot: Snapshot) -> bool:
    containers = [each for card in snapshot.cards for each in card.containers]
    figures = [(each.allocated_ratio, each.compute_ratio) for each in containers]
    return bool(figures) and all(None not in pair for pair in figures)
