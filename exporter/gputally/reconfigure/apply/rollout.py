"""Changing several nodes, a few at a time. The first failure stops those not yet begun."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from gputally.errors import GputallyError
from gputally.reconfigure.apply.held_node import HeldNode
from gputally.reconfigure.apply.journal import Timing
from gputally.reconfigure.apply.rights import missing_rights
from gputally.reconfigure.apply.run import Result, Run
from gputally.reconfigure.cluster import ROLE, ClusterClient
from gputally.reconfigure.default_install import NO_PLUGIN
from gputally.reconfigure.errors import ChangeError
from gputally.reconfigure.plan.plans import Plan
from gputally.reconfigure.plan.proposal import Proposal, propose

Say = Callable[[str, str], None]  # given a node and a line about it


@dataclass(frozen=True)
class Options:
    timing: Timing = field(default_factory=Timing)
    evict: bool = False
    max_unavailable: int = 1
    allow_cluster_wide: bool = False


async def prepare_rollout(
    cluster: ClusterClient, proposal: Proposal, options: Options
) -> "Rollout":
    """Checks that all of the proposal may be carried out. It writes nothing."""
    for plan in proposal.plans:
        if error := plan.refusal or (plan.manual_wiring and plan.manual_wiring.refusal):
            raise ChangeError(f"{plan.name}: {error.message}", error.fix, code=error.code)
        if plan.change and plan.view.plugin.is_placeholder:
            fix = "install one, or check --component-namespace"
            raise ChangeError(NO_PLUGIN, fix, code="no-plugin")
    if proposal.is_cluster_wide and not options.allow_cluster_wide:
        message = "this changes ClusterPolicy for every node"
        raise ChangeError(message, "add --allow-cluster-wide", code="cluster-wide")
    if missing := await missing_rights(cluster, proposal, options.evict):
        message = f"you may not {', '.join(map(str, missing))}, so nothing was changed"
        raise ChangeError(message, f"ask for the ClusterRole {ROLE}", code="forbidden")
    return Rollout(cluster, proposal, options)


class Rollout:
    """Carries out what `prepare_rollout` checked. Set `stop` to have each run let go."""

    def __init__(self, cluster: ClusterClient, proposal: Proposal, options: Options) -> None:
        self.plans = [plan for plan in proposal.plans if plan.has_work]
        self.stop = asyncio.Event()
        self._cluster, self._options = cluster, options
        self._named = {plan.name for plan in proposal.plans}
        self._has_failed = False
        self._places = asyncio.Semaphore(options.max_unavailable)
        self._one_at_a_time = asyncio.Lock()

    async def run(self, say: Say) -> list[Result]:
        return await asyncio.gather(*(self._run_node(plan, say) for plan in self.plans))

    async def _run_node(self, agreed: Plan, say: Say) -> Result:
        result = Result(agreed.name, "skipped", "not begun")
        async with self._places:
            try:
                async with self._one_at_a_time:  # each node's plan must see what the last one wrote
                    if self._has_failed or self.stop.is_set():
                        return result
                    run = await self._begin(agreed, say)
                unneeded = Result(agreed.name, "done", "already as asked")
                result = await run.finish() if run else unneeded
            except GputallyError as error:
                result = Result(agreed.name, "refused", str(error))
            finally:
                self._has_failed |= result.verdict != "done"
        return result

    async def _begin(self, agreed: Plan, say: Say) -> Run | None:
        """Plans again, since hours may have passed, and takes the node if the plan still holds."""
        node = await self._cluster.node(agreed.name)
        _, [plan] = await propose(self._cluster, [node], {node.name: agreed.target}, self._named)
        if plan.refusal:
            raise plan.refusal
        if not plan.has_work:
            return None
        was_shown = {*map(str, plan.wirings)} <= {*map(str, agreed.wirings)}
        if _moves(plan) != _moves(agreed) or not was_shown or plan.manual_wiring:
            raise ChangeError("it has changed since the plan was shown", "run this again")
        held = HeldNode(
            self._cluster,
            plan.view,
            self._options.timing,
            lambda line: say(node.name, line),
            self.stop,
        )
        run = Run(held, plan, self._options.evict)
        await run.begin()
        return run


def _moves(plan: Plan) -> list[tuple[str, str, str]]:
    """Its steps, less the ConfigMaps: an earlier node's change may have brought in another."""
    return [(step.kind, step.before, step.after) for step in plan.steps]
