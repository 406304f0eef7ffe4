"""A node's containers as a table."""

from rich.table import Table
from rich.text import Text

from gputally.model.snapshot import ContainerUsage, Snapshot


def pod_table(snapshot: Snapshot) -> Table:
    table = Table(title=Text(snapshot.node), title_justify="left", title_style="bold", box=None)
    table.add_column("GPU")
    table.add_column("NAMESPACE/POD", overflow="fold")
    for heading in ("GiB USED/HELD", "BUSY", "HELD"):
        table.add_column(heading, justify="right")
    table.add_column("")
    for card in snapshot.cards:
        for each in card.containers:
            table.add_row(
                str(card.gpu),
                Text(f"{each.namespace}/{each.pod}"),
                f"{_gib(each.memory_used_bytes)}/{_gib(each.memory_allocated_bytes)}",
                ("~" if each.compute_source == "estimate" else "") + _ratio(each.compute_ratio),
                _ratio(each.allocated_ratio),
                Text(_remark(each), style="red"),
            )
    return table


def _gib(size: int | None) -> str:
    return "?" if size is None else f"{size / 2**30:.1f}"


def _ratio(ratio: float | None) -> str:
    return "?" if ratio is None else f"{ratio:.2f}"


def _remark(container: ContainerUsage) -> str:
    if container.unallocated:
        return "squatter"
    if (container.memory_used_bytes or 0) > (container.memory_allocated_bytes or 2**62):
        return "over"
    return "idle" if container.compute_ratio == 0 else ""
