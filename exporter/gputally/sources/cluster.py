"""The API server and the kubelet, joined into one view of the cluster."""

import asyncio
from collections.abc import Callable, Set
from pathlib import Path

from gputally.clients.credentials import Endpoint
from gputally.model.cluster import Cluster
from gputally.sources.kubelet.source import Kubelet
from gputally.sources.kubernetes.pods import Interest
from gputally.sources.kubernetes.source import ApiServer


class ClusterSource:
    def __init__(
        self,
        node_name: str,
        credentials: Callable[[], Endpoint],
        kubelet_socket: Path,
        *,
        interest: Interest,
        namespace_keys: Set[str],
        ignored_resources: Set[str],
        retry_seconds: float,
    ) -> None:
        self._view: Cluster | None = None
        self.changed = asyncio.Event()  # cleared by whoever waits on it
        self.api = ApiServer(
            node_name,
            credentials,
            interest=interest,
            namespace_keys=namespace_keys,
            changed=self._api_changed,
            node_changed=self._node_changed,
        )
        self.kubelet = Kubelet(
            kubelet_socket,
            ignored_resources=ignored_resources,
            retry_seconds=retry_seconds,
            pods=lambda: self.api.pods.pods,
            changed=self._kubelet_changed,
        )

    @property
    def tried(self) -> bool:
        return self.api.tried and self.kubelet.health.tried

    async def run(self) -> None:
        await asyncio.gather(self.api.run(), self.kubelet.run())

    def tidy(self) -> None:
        """Call once for each sample."""
        self.kubelet.check_socket()
        self.api.pods.forget_old()

    def view(self) -> Cluster:
        """The same object for as long as nothing changes."""
        if self._view is None:
            self._view = Cluster(
                node=self.api.node,
                # Held back until then, or a pod could show under the wrong tenant for a moment.
                pods=dict(self.api.pods.pods) if self.api.tried else {},
                namespaces=self.api.namespaces,
                allocatable=self.kubelet.allocatable,
                grants=self.kubelet.grants,
                dra_uuids=self.api.dra_uuids,
                claims=dict(self.api.claims),
            )
        return self._view

    def _invalidate(self) -> None:
        self._view = None
        self.changed.set()

    def _api_changed(self) -> None:
        self._invalidate()
        self.kubelet.pods_changed()

    def _node_changed(self) -> None:
        self._invalidate()
        self.kubelet.devices_changed()

    def _kubelet_changed(self) -> None:
        self._invalidate()
        pods = self.api.pods.pods
        self.api.want_claims(
            claimed
            for uid, grants in self.kubelet.grants.items()
            if uid in pods and pods[uid].ended_at is None
            for grant in grants.containers.values()
            for claimed in grant.claimed
        )
