"""Finding missing rights before the first write, and not halfway through a change."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gputally.reconfigure.apply.journal import EVENT_NAMESPACE
from gputally.reconfigure.cluster import Survey
from gputally.reconfigure.plan import steps
from gputally.reconfigure.plan.plans import Plan

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class Right(NamedTuple):
    verb: str
    resource: str
    namespace: str = ""
    name: str = ""
    subresource: str = ""
    group: str = ""

    def __str__(self) -> str:
        resource = "/".join(filter(None, (self.resource, self.subresource)))
        where = f"in {self.namespace}" if self.namespace else ""
        return " ".join(filter(None, (self.verb, resource, self.name, where)))


def missing_rights(survey: Survey, plans: Iterable[Plan], evict: bool) -> list[Right]:
    def is_allowed(right: Right) -> bool:
        review = {"spec": {"resourceAttributes": right._asdict()}}
        api = survey.cluster.api
        answer = api.decode(api.send("POST", _REVIEWS, review), dict[str, Any])
        return bool(answer.get("status", {}).get("allowed"))

    needed = {each for plan in plans if plan.has_work for each in _needed(survey, plan, evict)}
    return [each for each in sorted(needed) if not is_allowed(each)]


def _needed(survey: Survey, plan: Plan, evict: bool) -> Iterator[Right]:
    yield Right("get", "nodes", name=plan.name)
    yield Right("patch", "nodes", name=plan.name)
    yield Right("create", "events", EVENT_NAMESPACE)
    edited = [each.config_map for each in plan.edits]
    edited += (each.config_map for each in plan.steps if each.kind == "vgpu" and each.config_map)
    for ref in edited:
        if not survey.config_map(ref):
            yield Right("create", "configmaps", ref.namespace)
        yield Right("patch", "configmaps", *ref)
    for wiring in plan.wirings:
        yield Right("patch", "clusterpolicies", name=wiring.policy.name, group="nvidia.com")
    roles = {role for each in plan.steps for role in steps.ROLES[each.kind]}
    for namespace in {e.namespace for e in plan.view.components.values() if e.role in roles}:
        yield Right("delete", "pods", namespace)
        yield Right("get", "pods", namespace, subresource="log")
    for blocker in plan.blockers if evict else ():
        if blocker.pod:
            yield Right("create", "pods", blocker.pod.ref.namespace, subresource="eviction")
