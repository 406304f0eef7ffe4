"""Blocking calls to the kubelet's socket."""

import time
from collections import defaultdict
from collections.abc import Iterable, Set
from pathlib import Path
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from gputally.model.cluster import ClaimedDevice, Grant
from gputally.sources.kubelet import podresources_pb2 as pb

MAX_REPLY_BYTES = 64 * 2**20  # Volcano lists one ID for each MiB
TIMEOUT_SECONDS = 5
_RATE_LIMIT_WAITS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8)  # the limit is shared with other clients

Reply = TypeVar("Reply", bound=Message)
Listing = list[tuple[tuple[str, str], dict[str, Grant]]]  # (namespace, name), grants by container


class KubeletError(Exception):
    pass


class KubeletClient:
    def __init__(self, socket: Path, ignored_resources: Set[str] = frozenset()) -> None:
        self._socket = socket
        self._ignored = ignored_resources

    def pods(self) -> Listing:
        reply = self._call("List", pb.ListResponse())
        return [
            (
                (pod.namespace, pod.name),
                {
                    each.name: Grant(self._device_ids(each.devices), _claimed(each))
                    for each in pod.containers
                    if each.devices or each.dynamic_resources
                },
            )
            for pod in reply.pod_resources
        ]

    def allocatable(self) -> dict[str, tuple[str, ...]]:
        reply = self._call("GetAllocatableResources", pb.AllocatableResponse())
        return self._device_ids(reply.devices)

    def _device_ids(self, entries: Iterable[pb.Devices]) -> dict[str, tuple[str, ...]]:
        """The kubelet sends one entry for each ID and NUMA node, in no fixed order."""
        merged: dict[str, set[str]] = defaultdict(set)
        for entry in entries:
            if (resource := entry.resource_name) not in self._ignored:
                merged[resource].update(entry.device_ids)
        return {resource: tuple(sorted(ids)) for resource, ids in merged.items()}

    def _call(self, method: str, reply: Reply) -> Reply:
        options = [
            ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
            ("grpc.default_authority", "localhost"),
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        # A channel of its own for each call follows a restarted kubelet with no back-off.
        with grpc.insecure_channel(f"unix:{self._socket}", options) as channel:
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes]
            call = channel.unary_unary(f"/v1.PodResourcesLister/{method}")
            for wait in (*_RATE_LIMIT_WAITS, None):
                try:
                    reply.MergeFromString(call(b"", timeout=TIMEOUT_SECONDS))
                    break
                except DecodeError as error:
                    raise KubeletError(f"{self._socket} is not a kubelet; {_FIX}") from error
                except grpc.RpcError as error:
                    if error.code() == grpc.StatusCode.UNIMPLEMENTED and method != "List":
                        break  # before Kubernetes 1.21
                    if wait is None or "rate limit" not in (error.details() or ""):
                        raise KubeletError(self._describe(error)) from error
                    time.sleep(wait)
        return reply

    def _describe(self, error: grpc.RpcError) -> str:
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            if "rate limit" in (error.details() or ""):
                return "the kubelet keeps rate-limiting; find the client that floods its socket"
            return "the kubelet's reply is over 64 MiB; raise Volcano's gpuMemoryFactor"
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return f"no answer on {self._socket} in {TIMEOUT_SECONDS} s; check the kubelet"
        return f"cannot use {self._socket} ({error.code().name}); {_FIX}"


_FIX = "run as root, mount the kubelet's pod-resources directory and check --kubelet-socket"


def _claimed(container: pb.Container) -> tuple[ClaimedDevice, ...]:
    devices = {
        (claim.claim_namespace, claim.claim_name, each.driver_name, each.device_name)
        for claim in container.dynamic_resources
        for each in claim.claim_resources
    }
    return tuple(ClaimedDevice(*fields) for fields in sorted(devices))
