"""What stands in the way of a change."""

from collections.abc import Iterable
from typing import NamedTuple

from gputally.model.text import as_text
from gputally.reconfigure.cluster import NodeView
from gputally.reconfigure.objects import Node, Pod, counts_devices, is_gpu_resource
from gputally.reconfigure.outcome import Outcome


class Blocker(NamedTuple):
    name: str
    reason: str
    pod: Pod | None = None  # one that --evict may take away

    def __str__(self) -> str:
        return f"{self.name} {self.reason}"


def blockers(view: NodeView, original: Outcome, needs_idle_cards: bool) -> list[Blocker]:
    using = {each.uid: card.gpu for card in view.cards for each in card.containers}
    found = []
    for pod in view.pods:
        held = [
            f"{count} {name}"
            for name, count in pod.requests.items()
            if is_gpu_resource(name) or name in (original.capacity or ())
        ]
        if pod.owner.kind == "ClusterPolicy":  # a validator, which mig-manager removes itself
            continue
        if held or pod.is_kai_fraction:
            reason = f"holds {', '.join(held) or 'a fraction of a GPU'}"
        elif pod.metadata.uid in using:
            reason = f"uses card {using[pod.metadata.uid]}"
        elif not view.cards and pod.asks_to_see_gpus and not pod.is_tied_to_node:
            reason = "may use a card through NVIDIA_VISIBLE_DEVICES"
        else:
            continue
        if pod.is_tied_to_node:
            reason += ", and cannot be evicted: take it off the node"
        elif not pod.owner.kind:
            reason += ", and has no controller to start it again"
        found.append(Blocker(f"pod {pod.ref}", reason, None if pod.is_tied_to_node else pod))
    return found + _processes(view, needs_idle_cards)


def _processes(view: NodeView, on_the_host: bool) -> list[Blocker]:
    """Those that no listed pod accounts for."""
    uids = {each.metadata.uid for each in view.pods}
    found: list[Blocker] = []
    for card in view.cards:
        hosts = [each for each in card.others if each.owner == "host" and on_the_host]
        leftovers = [each for each in card.containers if each.uid not in uids]
        for kind, processes in (
            *(("host process", each.processes) for each in hosts),
            *(("leftover process", each.processes or ()) for each in leftovers),
        ):
            found += (
                Blocker(f"{kind} {each.pid} ({as_text(each.name)})", f"uses card {card.gpu}")
                for each in processes
            )
    return found


def stranded(
    view: NodeView, wanted: Outcome, pending: Iterable[Pod], others: Iterable[Node]
) -> list[str]:
    """The pods that ask for a resource which the node would stop offering."""
    if wanted.capacity is None:
        return []
    vanishing = view.node.capacity.keys() - wanted.capacity.keys()
    elsewhere = {name for each in others for name in each.capacity}
    return [
        f"{'pod' if pod.spec.node_name else 'pending pod'} {pod.ref} asks for {name}, "
        + (
            "which only other nodes would offer"
            if name in elsewhere
            else "which no node would offer"
        )
        for pod in (*view.pods, *pending)
        for name in filter(counts_devices, pod.requests)
        if name in vanishing and (pod.spec.node_name or name not in elsewhere)
    ]
