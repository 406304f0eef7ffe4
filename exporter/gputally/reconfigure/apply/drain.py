"""Cordoning a node, and keeping jobs out of a change's way."""

import time

from gputally.reconfigure import ControlError
from gputally.reconfigure.apply.journal import HeldError
from gputally.reconfigure.apply.worksite import InterruptedRunError, Worksite
from gputally.reconfigure.kube import ApiError
from gputally.reconfigure.objects import Pod
from gputally.reconfigure.plan.blockers import blockers


class Drain:
    def __init__(self, site: Worksite, evict: bool, has_agent: bool) -> None:
        self._site, self._journal = site, site.journal
        self._evicts, self._has_agent = evict, has_agent

    def run(self) -> None:
        site = self._site
        if not site.cluster.node(site.name).spec.unschedulable:
            self._journal.record(unschedulable=True, cordoned=True)
            self._journal.event("Cordoned", "cordoned")
        # The scheduler may still bind a pod that it placed just before the cordon.
        time.sleep(site.timing.poll)
        site.wait(lambda: self._in_the_way(needs_agent=self._has_agent), site.timing.drain)
        self._journal.event("Drained", "no pod or process is in the way")

    def check_again(self) -> None:
        """A pod that names its node, or tolerates every taint, arrives in spite of the cordon."""
        try:
            self._site.wait(lambda: self._in_the_way(needs_agent=False), self._site.timing.drain)
        except HeldError:
            raise
        except ControlError as error:  # a rollback would disturb that pod just as much
            raise InterruptedRunError(str(error)) from error

    def _in_the_way(self, *, needs_agent: bool) -> list[str]:
        progress = self._journal.progress
        # The process that made a change fail must not hold up its rollback too.
        view = self._site.view(ask_agent=self._has_agent and progress.phase != "undoing")
        if not view.node.spec.unschedulable:
            raise ControlError("something else uncordoned it")
        found = blockers(view, progress.change.original[0], progress.change.needs_idle_cards)
        if needs_agent and progress.phase == "draining" and not view.has_agent:
            return [*map(str, found), f"the agent cannot see the processes ({view.agent_problem})"]
        # No job is ended for a change that something else would still hold up.
        evicts = self._evicts and all(each.pod for each in found)
        return [f"{e}{self._evict(e.pod) if evicts and e.pod else ''}" for e in found]

    def _evict(self, pod: Pod) -> str:
        """Returns a remark if that was refused, as by a disruption budget."""
        if pod.metadata.deletion_timestamp:
            return ""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": pod.ref._asdict(),
            "deleteOptions": {"preconditions": {"uid": pod.metadata.uid}},
        }
        path = f"{pod.ref.path('pods')}/eviction"
        try:
            self._site.cluster.api.send("POST", path, eviction, once=True)
        except ApiError as error:
            return f" (not evicted: {error})"
        self._journal.event("Evicted", f"evicted pod {pod.ref}")
        return ""
