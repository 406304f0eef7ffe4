"""A held node, and the few things that can be done to it."""

import threading
import time
from collections.abc import Callable, Sequence

from gputally.reconfigure import ControlError
from gputally.reconfigure.apply.journal import Journal, Timing
from gputally.reconfigure.cluster import Cluster, NodeView
from gputally.reconfigure.components import Role
from gputally.reconfigure.kube import ApiError
from gputally.reconfigure.objects import Node
from gputally.reconfigure.plan.plans import Edit
from gputally.sources.agents import NodeReading

_SHOWN = 4


class InterruptedRunError(ControlError):
    pass


class Worksite:
    def __init__(
        self,
        cluster: Cluster,
        node: Node,
        timing: Timing,
        say: Callable[[str], None],
        stop: threading.Event,
    ) -> None:
        self.cluster, self.name, self.timing, self.say = cluster, node.name, timing, say
        self.journal = Journal(cluster, node, timing, say)
        self.known = cluster.components()
        self._stop = stop

    def view(self, *, ask_agent: bool = False) -> NodeView:
        cluster, name = self.cluster, self.name
        reading = cluster.readings([name])[name] if ask_agent else NodeReading(name)
        return NodeView(cluster.node(name), cluster.pods_on(name), reading, self.known)

    def wait(self, outstanding: Callable[[], Sequence[str]], seconds: float = 0) -> None:
        """Until nothing is outstanding. The API server may be away for some of that time."""
        seconds = seconds or self.timing.step
        deadline, shown = time.monotonic() + seconds, ""
        while True:
            if self._stop.is_set():
                raise InterruptedRunError("interrupted")
            try:
                self.journal.renew()
                if not (reasons := outstanding()):
                    return
            except ApiError as error:
                reasons = [str(error)]
            more = [f"{len(reasons) - _SHOWN} more"] if len(reasons) > _SHOWN else []
            text = "; ".join([*reasons[:_SHOWN], *more])
            if time.monotonic() > deadline:
                raise ControlError(f"timed out after {seconds:g} s: {text}")
            if text != shown:
                self.say(f"waiting: {(shown := text)}")
            self._stop.wait(self.timing.poll)

    def restart(self, *roles: Role) -> None:
        """A new pod mounts its ConfigMap as it is now, and reads it."""
        self.journal.record()  # only the holder may go on
        old = self.view().pods_of(*roles)
        for pod in old:
            self.cluster.api.delete(pod.ref.path("pods"), pod.metadata.uid)
        uids = {each.metadata.uid for each in old}
        self.wait(
            lambda: [
                f"pod {each.ref} is ending"
                for each in self.cluster.pods_on(self.name)
                if each.metadata.uid in uids
            ]
        )

    def edit(self, edit: Edit) -> bool:
        """Whether that changed anything."""
        ref, api = edit.config_map, self.cluster.api
        self.journal.record()
        while True:
            present = self.cluster.config_map(ref)
            data = edit.applied_to(present.data if present else {})
            try:
                if present is None:
                    labels = {"app.kubernetes.io/managed-by": "gputally"}
                    created = {"metadata": {"name": ref.name, "labels": labels}, "data": data}
                    api.send("POST", f"/api/v1/namespaces/{ref.namespace}/configmaps", created)
                elif data != present.data:
                    guard = {"resourceVersion": present.metadata.resource_version}
                    changed = {k: v for k, v in data.items() if present.data.get(k) != v}
                    api.send("PATCH", ref.path("configmaps"), {"metadata": guard, "data": changed})
            except ApiError as error:
                if error.status != 409:
                    raise
            else:
                return present is None or data != present.data
