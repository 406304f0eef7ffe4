"""What stands in the way of a change."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from gputally.model import MIB
from gputally.model.snapshot import CardUsage
from gputally.model.text import as_text
from gputally.reconfigure.objects import Pod, counts_devices, is_gpu_resource
from gputally.reconfigure.outcome import Outcome
from gputally.reconfigure.state import NodeView

# More than the driver itself uses of an idle card and of each idle instance.
_IDLE_BYTES, _IDLE_INSTANCE_BYTES = 128 * MIB, 40 * MIB


class Blocker(NamedTuple):
    name: str
    reason: str
    pod: Pod | None = None  # one that --evict may take away
    may_end_with_pods: bool = False  # nobody knows whose it is
    is_only_feared: bool = False  # nothing was seen, either way

    def __str__(self) -> str:
        return f"{self.name} {self.reason}"


def blockers(view: NodeView, original: Outcome, needs_idle_cards: bool) -> list[Blocker]:
    unseen = list(_unseen_use(view))
    sees_processes = bool(view.cards) and not unseen and not view.may_miss_processes
    return [*_pods(view, original, sees_processes), *_processes(view, needs_idle_cards), *unseen]


def _pods(view: NodeView, original: Outcome, sees_processes: bool) -> Iterator[Blocker]:
    using = {
        container.uid: card.gpu for card in view.readable_cards for container in card.containers
    }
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
        elif not sees_processes and pod.asks_to_see_gpus and not pod.is_tied_to_node:
            reason = "may use a card through NVIDIA_VISIBLE_DEVICES"
        else:
            continue
        if pod.is_tied_to_node:
            reason += ", and cannot be evicted: take it off the node"
        elif not pod.owner.kind:
            reason += ", and has no controller to start it again"
        yield Blocker(f"pod {pod.ref}", reason, None if pod.is_tied_to_node else pod)


def _processes(view: NodeView, on_the_host: bool) -> Iterator[Blocker]:
    """The processes that no listed pod accounts for."""
    uids = {pod.metadata.uid for pod in view.pods}
    for card in view.readable_cards:
        groups = [
            ("leftover process", container.processes or ())
            for container in card.containers
            if container.uid not in uids
        ]
        for other in card.others:
            if other.owner == "host" and on_the_host:
                groups.append(("host process", other.processes))
            elif other.owner == "unexplained":
                groups.append(("unidentified process", other.processes))
        for kind, processes in groups:
            for process in processes:
                name = f"{kind} {process.pid} ({as_text(process.name)})"
                is_unknown = kind == "unidentified process"
                yield Blocker(name, f"uses card {card.gpu}", may_end_with_pods=is_unknown)


def _unseen_use(view: NodeView) -> Iterator[Blocker]:
    """Cards on which something may run that the agent cannot list."""
    for card in view.readable_cards:
        name = f"card {card.gpu}"
        if (unlisted := _unlisted_bytes(card)) is not None:
            used = f"has {unlisted / 2**30:.1f} GiB in use by processes that the agent cannot list"
            yield Blocker(name, used, may_end_with_pods=True)
        elif card.memory_used_bytes is None and (view.may_miss_processes or not card.others):
            unseen = "may be in use: the agent sees neither its processes nor its memory"
            yield Blocker(name, unseen, may_end_with_pods=True, is_only_feared=True)


def _unlisted_bytes(card: CardUsage) -> int | None:
    unlisted = sum(
        (other.memory_used_bytes or 0)
        - sum(process.memory_used_bytes or 0 for process in other.processes)
        for other in card.others
        if other.owner == "unexplained"
    )
    return unlisted if unlisted > _IDLE_BYTES + len(card.instances) * _IDLE_INSTANCE_BYTES else None


def stranded(
    view: NodeView, wanted: Outcome, pending: Iterable[Pod], offered: Collection[str]
) -> list[str]:
    """The pods that ask for a resource which the node would stop offering.

    `offered` holds the resources of all nodes, once every change is made.
    """
    if wanted.capacity is None:
        return []
    vanishing = view.node.capacity.keys() - wanted.capacity.keys()
    return [
        f"{'pod' if pod.spec.node_name else 'pending pod'} {pod.ref} asks for {name}, which "
        + ("only other nodes would offer" if name in offered else "no node would offer")
        for pod in (*view.pods, *pending)
        for name in filter(counts_devices, pod.requests)
        if name in vanishing and (pod.spec.node_name or name not in offered)
    ]
