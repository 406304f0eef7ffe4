"""Carrying out one node's plan: cordon, drain, change, verify, uncordon; or roll back."""

import contextlib
import re
from typing import Literal, NamedTuple

from msgspec.structs import replace

from gputally.model.text import as_text
from gputally.reconfigure import ControlError
from gputally.reconfigure.apply.drain import Drain
from gputally.reconfigure.apply.journal import HeldError
from gputally.reconfigure.apply.taking import take
from gputally.reconfigure.apply.worksite import InterruptedRunError, Worksite
from gputally.reconfigure.change import VERSION, Change, Progress
from gputally.reconfigure.cluster import POLICIES
from gputally.reconfigure.kube import ApiError
from gputally.reconfigure.objects import Pod
from gputally.reconfigure.outcome import Outcome, mismatches
from gputally.reconfigure.plan import steps
from gputally.reconfigure.plan.plans import Plan

_LOG_LINES_READ, _LOG_LINES_SHOWN = 200, 8
_TELLING = re.compile(r"error|fail|fatal|panic|in use|does not exist|did not|^[EF][0-9]{4} ", re.I)

Verdict = Literal["done", "unchanged", "rolled-back", "stuck", "interrupted", "refused", "skipped"]


class Result(NamedTuple):
    node: str
    verdict: Verdict
    detail: str = ""


class Run:
    def __init__(self, site: Worksite, plan: Plan, evict: bool) -> None:
        self._site, self._plan, self._journal = site, plan, site.journal
        # An unfinished change may itself have sent the agent away.
        had_agent = plan.resumes and plan.change and plan.change.has_agent and site.cluster.agents
        self._has_agent = plan.view.has_agent or bool(had_agent)
        self._drain = Drain(site, evict, self._has_agent)

    @property
    def _change(self) -> Change:
        return self._journal.progress.change

    def begin(self) -> None:
        """Take the node, and write what all nodes share. The node itself is not changed yet."""
        plan, found = self._plan, self._plan.progress
        if found and (plan.resumes or not plan.change):
            self._journal.take(found, found)
            return
        assert plan.change
        previous = found.previous if found and found.phase == "draining" else found
        progress = Progress(
            VERSION,
            "draining",
            plan.change,
            cordoned=bool(found and found.cordoned and plan.view.node.spec.unschedulable),
            previous=previous,
            to_roll_back=plan.undoes,
        )
        self._journal.take(found, progress)
        try:
            self._prepare()
        except HeldError:
            raise
        except ControlError:
            self._give_up()
            raise

    def finish(self) -> Result:
        try:
            return self._finish()
        except HeldError as error:
            return self._result("refused", str(error))
        except (InterruptedRunError, ApiError) as error:
            with contextlib.suppress(ControlError):
                self._journal.release(self._journal.progress)
            fix = "it stays cordoned; run this again to resume, or gputally sharing rollback"
            return self._result("interrupted", f"{error}; {fix}")

    def _finish(self) -> Result:
        journal = self._journal
        if not self._plan.change:
            self._give_up()
            return self._result("done", "nothing had been changed")
        try:
            self._drain.run()
        except HeldError:
            raise
        except ControlError as error:
            if journal.progress.phase != "draining":
                raise InterruptedRunError(str(error)) from error
            journal.event("Abandoned", f"giving up with nothing changed: {error}", warning=True)
            self._give_up()
            return self._result("unchanged", str(error))
        if self._plan.undoes:
            previous = journal.progress.previous or journal.progress
            journal.record(phase="undoing", begun=previous.begun, previous=None, to_roll_back=False)
            return self._undo()
        return self._apply()

    def _result(self, verdict: Verdict, detail: str) -> Result:
        return Result(self._site.name, verdict, detail)

    def _prepare(self) -> None:
        site = self._site
        for edit in self._plan.edits:
            if site.edit(edit):
                self._journal.event("ConfigAdded", f"added a config to {edit.config_map}")
        for wiring in self._plan.wirings:
            site.cluster.api.send("PATCH", f"{POLICIES}/{wiring.policy.name}", wiring.patch)
            self._journal.event("PolicyChanged", f"set {wiring} in ClusterPolicy")

        def unmounted() -> list[str]:
            site.known = site.cluster.components()
            mounted = {
                ref for each in site.view().components.values() for ref in each.config_maps()
            }
            wanted = (each.config_map for each in self._plan.wirings)
            return [f"the operator has not mounted {ref}" for ref in wanted if ref not in mounted]

        if self._plan.wirings:
            site.wait(unmounted)

    def _give_up(self) -> None:
        """Only while draining. A node that was stuck keeps its cordon."""
        progress = self._journal.progress
        stuck = bool(progress.previous and progress.previous.phase == "stuck")
        self._close(progress.previous, uncordon=progress.cordoned and not stuck)

    def _close(self, progress: Progress | None, *, uncordon: bool) -> None:
        self._journal.release(progress, uncordon=uncordon)
        if uncordon:
            self._journal.event("Uncordoned", "uncordoned")

    def _apply(self) -> Result:
        journal, change = self._journal, self._change
        try:
            for number in range(max(journal.progress.begun, 1), len(change.steps) + 1):
                step = change.steps[number - 1]
                journal.record(phase="applying", begun=number, previous=None)
                journal.event("Step", steps.describe(step))
                take(self._site, self._drain, step)
            self._verify(change.wanted)
        except (HeldError, InterruptedRunError):
            raise
        except ControlError as error:
            self._report("Failed", error)
            journal.record(phase="undoing", problem=str(error), previous=None)
            return self._undo()
        journal.event("Applied", f"verified: {change.wanted.summary}")
        progress = journal.progress
        self._close(replace(progress, phase="applied"), uncordon=progress.cordoned)
        return self._result("done", change.wanted.summary)

    def _undo(self) -> Result:
        journal, change = self._journal, self._change
        problem = as_text(journal.progress.problem, 1000)
        try:
            for number in range(journal.progress.begun, 0, -1):
                step = change.steps[number - 1].reversed()
                journal.record(begun=number)
                journal.event("Step", f"rolling back: {steps.describe(step)}")
                take(self._site, self._drain, step)
            reached = self._verify(*change.original)
        except (HeldError, InterruptedRunError, ApiError):
            raise
        except ControlError as error:
            self._report("RollbackFailed", error)
            problem = "; ".join(filter(None, [problem, f"the rollback failed: {error}"]))
            journal.release(replace(journal.progress, phase="stuck", problem=problem))
            fix = "it stays cordoned; remove the cause, then run gputally sharing rollback"
            return self._result("stuck", f"{problem}; {fix}")
        journal.event("RolledBack", f"verified: back to {reached.summary}")
        progress = journal.progress
        self._close(replace(progress, phase="rolled-back", begun=0), uncordon=progress.cordoned)
        if self._plan.target is None:
            return self._result("done", reached.summary)
        return self._result("rolled-back", problem or "finished an interrupted rollback")

    def _verify(self, *acceptable: Outcome) -> Outcome:
        """Twice running: a restarted plugin's old resources linger for a moment."""
        matched: list[Outcome] = []

        def outstanding() -> list[str]:
            view = self._site.view(ask_agent=self._has_agent)
            found = [mismatches(each, view) for each in acceptable]
            reasons = min(found, key=len)
            if self._has_agent and not view.cards and not reasons:
                reasons = [f"the agent shows no card ({view.agent_problem})"]
            matched[:] = [] if reasons else [*matched, acceptable[found.index(reasons)]]
            return reasons or (["checking once more"] if len(matched) < 2 else [])

        self._site.wait(outstanding)
        return matched[-1]

    def _report(self, reason: str, error: ControlError) -> None:
        self._journal.event(reason, f"failed: {error}", warning=True)
        roles = {role for each in self._change.steps for role in steps.ROLES[each.kind]}
        with contextlib.suppress(ApiError):
            for pod in self._site.view().pods_of(*roles, self._change.wanted.plugin):
                self._show_log(pod)

    def _show_log(self, pod: Pod) -> None:
        for container in pod.spec.all_containers:
            lines = self._site.cluster.log_of(pod, container.name, _LOG_LINES_READ)
            for line in list(filter(_TELLING.search, lines))[-_LOG_LINES_SHOWN:]:
                self._site.say(f"log of {pod.name}/{container.name}: {as_text(line, 400)}")
