import asyncio
from typing import TYPE_CHECKING, Any

import click

from gputally.cli.agent_options import AgentFlags, agent_options
from gputally.model.snapshot import SnapshotReply
from gputally.model.text import as_text

if TYPE_CHECKING:
    from gputally.clients.agents import NodeReading


@click.command("explain")
@click.argument("pod")
@click.option("--node", help="The pod's node, to spare asking every agent.")
@click.option(
    "-o",
    "--output",
    type=click.Choice(["json"], case_sensitive=False),
    help="The snapshot, with only this pod's cards.",
)
@agent_options
def command(pod: str, node: str | None, output: str | None, **flags: Any) -> None:
    """Show how one pod's figures and its charged share came about.

    POD is a name, or NAMESPACE/NAME as `top -A` shows it.
    """
    from rich.text import Text

    from gputally.cli.views.explanation import Explanation
    from gputally.cli.views.problems import problem_lines
    from gputally.cli.views.terminal import Terminal
    from gputally.fleet import overview, pods

    source = AgentFlags(**flags)
    prefix, _, name = pod.rpartition("/")
    namespace = source.chosen_namespace() if prefix in ("", "pod", "pods") else prefix
    readings = asyncio.run(_read(source, node))
    snapshots = overview.snapshots_of(readings)
    if found := pods.find(snapshots, namespace, name):
        nodes = {snapshot.node for snapshot in found.values()}
        readings = [reading for reading in readings if reading.node in nodes]
    problems = problem_lines(overview.unreachable(readings), overview.warnings(readings))
    Terminal(stderr=True).print(problems)
    if not found:
        raise click.ClickException(_not_found(namespace, name, pods.named_like(snapshots, name)))
    terminal = Terminal()
    if output == "json":
        terminal.print_json(SnapshotReply(tuple(found.values())))
        return
    for number, (uid, snapshot) in enumerate(found.items()):
        terminal.print([*[Text()] * bool(number), *Explanation(terminal.screen).of(snapshot, uid)])


async def _read(source: AgentFlags, node: str | None) -> "list[NodeReading]":
    async with source.open() as agents:
        return await agents.read([node] if node else None)


def _not_found(namespace: str | None, name: str, guesses: list[str]) -> str:
    hint = f"did you mean {' or '.join(guesses)}?" if guesses else "top -A lists those that do"
    where = f" in namespace {namespace}" if namespace else ""
    return as_text(f"no pod {name}{where} holds or uses a GPU now; {hint}", 1000)
