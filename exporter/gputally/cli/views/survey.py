"""One run of `gputally top`: reading the agents and showing the result, once or repeatedly."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rich.text import Text

from gputally.cli.views import top
from gputally.cli.views.figures import some_of
from gputally.cli.views.layout import Screen, plain
from gputally.cli.views.rows import Row, Selection, select
from gputally.cli.views.terminal import Terminal
from gputally.model import Record
from gputally.sources.agents import AgentsError, ClusterAgents, NodeReading, OneAgent

_NODES_NAMED = 8


class Problem(Record, frozen=True):
    node: str
    problem: str


class Result(Record, frozen=True):
    """These fields are public: `top -o json` prints them."""

    by: str
    items: list[Row]
    unreachable: list[Problem]
    warnings: list[Problem]
    version: int = 1


def problems(readings: Sequence[NodeReading]) -> tuple[list[Problem], list[Problem]]:
    """The nodes that could not be read, and those whose figures may be incomplete."""
    unreachable = [Problem(each.node, each.problem) for each in readings if not each.snapshot]
    snapshots = [each.snapshot for each in readings if each.snapshot]
    return unreachable, [
        Problem(each.node, why) for each in snapshots for why in top.troubles(each)
    ]


def complaints(unreachable: Sequence[Problem], warnings: Sequence[Problem]) -> list[Text]:
    """Nodes with the same trouble share a line."""
    nodes = defaultdict(list)
    for kind, style, found in (("Not read", "red", unreachable), ("Warning", "yellow", warnings)):
        for each in found:
            nodes[kind, style, each.problem].append(each.node)
    return [
        plain(f"{kind}: {some_of(names, _NODES_NAMED)}: {problem}", style)
        for (kind, style, problem), names in nodes.items()
    ]


@dataclass
class Survey:
    reader: ClusterAgents | OneAgent
    selection: Selection
    selector: str | None
    nodes: tuple[str, ...]
    output: str | None
    headers: bool

    async def once(self) -> bool:
        """Whether every node was read."""
        async with self.reader:
            result = await self._read()
        terminal = Terminal()
        if self.output == "json":
            terminal.print_json(result)
        else:
            terminal.print(self._table(result, terminal.screen))
            terminal.print(self._legend(result, terminal.screen))
        Terminal(stderr=True).print(self._messages(result))
        return not result.unreachable

    async def watch(self, interval: float) -> None:
        """A failure at the start is the user's to fix; a later one may pass, so it is outlasted."""
        terminal, errors = Terminal(), Terminal(stderr=True)
        async with self.reader:
            result: Result | AgentsError = await self._read()
            with terminal.frames() as show:
                while True:
                    if isinstance(result, AgentsError):
                        body, footer, messages = [], [], [plain(f"Error: {result}", "red")]
                    else:
                        body = self._table(result, terminal.screen)
                        footer = self._legend(result, terminal.screen)
                        messages = self._messages(result)
                    if self.output != "json" and terminal.is_live:
                        clock = Text(f"{time.strftime('%X')}, every {interval:g} s", "dim")
                        show(body, [*footer, *messages, clock])
                    else:
                        errors.print(messages)
                        if self.output != "json":
                            show(body, [])
                        elif isinstance(result, Result):
                            terminal.print_json(result, on_one_line=True)
                    await asyncio.sleep(interval)
                    result = await self._read_or_error()

    async def _read_or_error(self) -> Result | AgentsError:
        try:
            return await self._read()
        except AgentsError as error:
            return error

    async def _read(self) -> Result:
        selection = self.selection
        if self.selector and isinstance(self.reader, ClusterAgents):
            pods = await self.reader.pods(selection.namespace, self.selector)
            selection = selection._replace(uids=frozenset(each.uid for each in pods))
        readings = await self.reader.read(set(self.nodes))
        missing = sorted(set(self.nodes) - {each.node for each in readings})
        readings += (NodeReading(node, problem="that agent is not this node's") for node in missing)
        rows = select([each.snapshot for each in readings if each.snapshot], selection)
        return Result(selection.by, rows, *problems(readings))

    def _table(self, result: Result, screen: Screen) -> list[Text]:
        if not result.items:
            return []
        wide = self.output == "wide"
        return top.lines(result.items, self.selection, screen, wide=wide, headers=self.headers)

    def _legend(self, result: Result, screen: Screen) -> list[Text]:
        if self.output or not (result.items and self.headers):
            return []
        return top.legend(result.items, self.selection, screen)

    def _messages(self, result: Result) -> list[Text]:
        messages = complaints(result.unreachable, result.warnings)
        if not result.items and self.output != "json":
            what = "Nothing is idle" if self.selection.idle else "No pod holds or uses a GPU"
            matching = f" with {self.selector}" if self.selector else ""
            namespace = self.selection.namespace
            where = f" in namespace {namespace}; -A looks in all" if namespace else ""
            seen = " on the nodes that were read" if result.unreachable else ""
            messages.append(plain(f"{what}{matching}{seen}{where}."))
        return messages
