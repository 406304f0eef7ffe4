import asyncio
import difflib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from gputally.cli.agent_options import Target, agent_options
from gputally.model.counters import Counters
from gputally.model.snapshot import Snapshot, SnapshotReply
from gputally.model.text import as_text

if TYPE_CHECKING:
    from gputally.sources.agents import ClusterAgents, NodeReading, OneAgent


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
    from gputally.cli.views.survey import complaints, problems
    from gputally.cli.views.terminal import Terminal

    target = Target(**flags)
    reader = target.reader()
    prefix, _, name = pod.rpartition("/")
    namespace = target.chosen_namespace() if prefix in ("", "pod", "pods") else prefix
    readings = asyncio.run(_read(reader, node))
    snapshots = [each.snapshot for each in readings if each.snapshot]
    found = {
        container.uid: snapshot
        for snapshot in snapshots
        for card in snapshot.cards
        for container in card.containers
        if container.pod == name and namespace in (None, container.namespace)
    }
    nodes = {each.node for each in found.values()}
    relevant = [each for each in readings if each.node in nodes or not found]
    Terminal(stderr=True).print(complaints(*problems(relevant)))
    if not found:
        raise click.ClickException(as_text(_not_found(namespace, name, snapshots), 1000))
    terminal = Terminal()
    if output == "json":
        terminal.print_json(SnapshotReply(tuple(map(_with_cards_of, found, found.values()))))
        return
    for number, (uid, snapshot) in enumerate(found.items()):
        terminal.print([*[Text()] * bool(number), *Explanation(terminal.screen).of(snapshot, uid)])


async def _read(reader: "ClusterAgents | OneAgent", node: str | None) -> "list[NodeReading]":
    async with reader:
        return await reader.read([node] if node else None)


def _with_cards_of(uid: str, snapshot: Snapshot) -> Snapshot:
    cards = (card for card in snapshot.cards if any(each.uid == uid for each in card.containers))
    return replace(snapshot, cards=tuple(cards), tenants=(), counters=Counters())


def _not_found(namespace: str | None, name: str, snapshots: Sequence[Snapshot]) -> str:
    pods = {
        f"{each.namespace}/{each.pod}": each.pod
        for snapshot in snapshots
        for card in snapshot.cards
        for each in card.containers
    }
    alike = {each for each in pods.values() if name in each} or set(
        difflib.get_close_matches(name, pods.values(), cutoff=0.8)
    )
    guesses = sorted(full for full, pod in pods.items() if pod in alike)[:3]
    hint = f"did you mean {' or '.join(guesses)}?" if guesses else "top -A lists those that do"
    where = f" in namespace {namespace}" if namespace else ""
    return f"no pod {name}{where} holds or uses a GPU now; {hint}"
