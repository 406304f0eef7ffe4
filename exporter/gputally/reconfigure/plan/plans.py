"""A plan: the change to a node, and what must be written beforehand for all nodes to see."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gputally.reconfigure import ControlError
from gputally.reconfigure.change import Change, Progress, Step
from gputally.reconfigure.cluster import NodeView, Survey
from gputally.reconfigure.objects import ClusterPolicy, Ref
from gputally.reconfigure.outcome import Outcome
from gputally.reconfigure.plan.blockers import Blocker
from gputally.reconfigure.target import Target


class Edit(NamedTuple):
    """To a ConfigMap's data. It is a function, so that it keeps what others write meanwhile."""

    config_map: Ref
    applied_to: Callable[[dict[str, str]], dict[str, str]]


class Wiring(NamedTuple):
    """Pointing the GPU Operator at a ConfigMap, which restarts a component on every node."""

    policy: ClusterPolicy
    section: str
    config_map: Ref

    @property
    def patch(self) -> dict[str, Any]:
        return {"spec": {self.section: {"config": {"name": self.config_map.name}}}}

    def __str__(self) -> str:
        return f"{self.section}.config.name={self.config_map.name}"


@dataclass
class Plan:
    view: NodeView
    target: Target | None  # None for a rollback
    progress: Progress | None = None  # as found on the node
    before: Outcome | None = None
    after: Outcome | None = None
    change: Change | None = None  # None if there is nothing to do
    edits: list[Edit] = field(default_factory=list)
    wirings: list[Wiring] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)
    stranded: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    refusal: str = ""

    @property
    def name(self) -> str:
        return self.view.node.name

    @property
    def has_work(self) -> bool:
        """Even with nothing to change, an interrupted run may have left its cordon."""
        return bool(self.change or (self.progress and self.progress.is_open))

    @property
    def resumes(self) -> bool:
        return bool(self.progress and self.progress.phase in ("applying", "undoing"))

    @property
    def undoes(self) -> bool:
        return self.target is None or bool(self.progress and self.progress.phase == "undoing")

    @property
    def steps(self) -> list[Step]:
        """In the order in which they would be taken."""
        steps = self.change.steps if self.change else ()
        return [each.reversed() for each in reversed(steps)] if self.undoes else list(steps)


def check_editable(survey: Survey, ref: Ref, plan: Plan) -> None:
    config_map = survey.config_map(ref)
    if config_map and config_map.immutable:
        raise ControlError(f"ConfigMap {ref} is immutable; point its component at a mutable copy")
    if config_map and config_map.owner.kind == "ClusterPolicy":
        raise ControlError(f"the operator rewrites ConfigMap {ref}; name one of your own")
    if config_map and config_map.deployed_by:
        plan.notes.append(
            f"{config_map.deployed_by} manages ConfigMap {ref}, and would revert this edit; "
            "copy it there (plan -o yaml prints it)"
        )
