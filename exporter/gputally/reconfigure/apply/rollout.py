"""Changing several nodes, a few at a time. The first failure stops those not yet begun."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from gputally.files import InputError
from gputally.reconfigure import ControlError
from gputally.reconfigure.apply.journal import Timing
from gputally.reconfigure.apply.run import Result, Run
from gputally.reconfigure.apply.worksite import Worksite
from gputally.reconfigure.cluster import Cluster, Survey
from gputally.reconfigure.plan.planning import plan_nodes
from gputally.reconfigure.plan.plans import Plan


@dataclass
class Rollout:
    cluster: Cluster
    say: Callable[[str, str], None]  # given a node and a line about it
    timing: Timing
    evict: bool = False
    max_unavailable: int = 1
    stop: threading.Event = field(default_factory=threading.Event)  # set it to interrupt

    def __post_init__(self) -> None:
        self._failed = threading.Event()
        self._one_at_a_time = threading.Lock()

    def run(self, plans: Sequence[Plan]) -> list[Result]:
        with ThreadPoolExecutor(self.max_unavailable) as pool:
            return list(pool.map(self._run_node, (each for each in plans if each.has_work)))

    def _run_node(self, agreed: Plan) -> Result:
        result = Result(agreed.name, "skipped", "not begun")
        try:
            with self._one_at_a_time:  # each node's plan must see what the last one wrote
                if self._failed.is_set() or self.stop.is_set():
                    return result
                run = self._begin(agreed)
            result = run.finish() if run else Result(agreed.name, "done", "already as asked")
        except (ControlError, InputError) as error:
            result = Result(agreed.name, "refused", str(error))
        finally:
            if result.verdict != "done":
                self._failed.set()
        return result

    def _begin(self, agreed: Plan) -> Run | None:
        """Hours may have passed since the plan was agreed to, so it is made again."""
        node = self.cluster.node(agreed.name)
        [plan] = plan_nodes(Survey(self.cluster), [(node, agreed.target)])
        if plan.refusal:
            raise ControlError(plan.refusal)
        if not plan.has_work:
            return None
        was_shown = {*map(str, plan.wirings)} <= {*map(str, agreed.wirings)}
        if _moves(plan) != _moves(agreed) or not was_shown:
            raise ControlError("it has changed since the plan was shown; run this again")
        site = Worksite(
            self.cluster, node, self.timing, lambda line: self.say(node.name, line), self.stop
        )
        run = Run(site, plan, self.evict)
        run.begin()
        return run


def _moves(plan: Plan) -> list[tuple[str, str, str]]:
    """Without the ConfigMaps: an earlier node's change may have pointed the operator at another."""
    return [(each.kind, each.before, each.after) for each in plan.steps]
