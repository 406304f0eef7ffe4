"""The few fields of Kubernetes's objects that are read. The decoder skips the rest."""

from datetime import datetime
from typing import Any

import msgspec
from msgspec import field


class Part(msgspec.Struct, rename="camel", frozen=True):
    pass


class OwnerReference(Part, frozen=True):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    controller: bool = False


class ObjectMeta(Part, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[OwnerReference] = []


class Object(Part, frozen=True):
    metadata: ObjectMeta


class NodeStatus(Part, frozen=True):
    allocatable: dict[str, Any] = {}


class Node(Object, frozen=True):
    status: NodeStatus = field(default_factory=NodeStatus)


class Variable(Part, frozen=True):
    name: str
    value: str = ""


class Resources(Part, frozen=True):
    limits: dict[str, str | int | float] = {}


class ContainerSpec(Part, frozen=True):
    name: str
    restart_policy: str = ""
    env: list[Variable] = []
    resources: Resources = field(default_factory=Resources)


class PodSpec(Part, frozen=True):
    containers: list[ContainerSpec] | None = None  # null in a bookmark
    init_containers: list[ContainerSpec] = []
    ephemeral_containers: list[ContainerSpec] = []
    host_pid: bool = field(name="hostPID", default=False)


class Terminated(Part, frozen=True):
    exit_code: int = 0
    finished_at: datetime | None = None
    container_id: str = field(name="containerID", default="")


class State(Part, frozen=True):
    terminated: Terminated | None = None


class ContainerStatus(Part, frozen=True):
    name: str
    container_id: str = field(name="containerID", default="")
    state: State = field(default_factory=State)
    last_state: State = field(default_factory=State)


class PodStatus(Part, frozen=True):
    phase: str = ""
    start_time: datetime | None = None
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []
    ephemeral_container_statuses: list[ContainerStatus] = []


class Pod(Object, frozen=True):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)


class SliceDevice(Part, frozen=True):
    name: str
    attributes: dict[str, dict[str, Any]] = {}
    basic: dict[str, Any] = {}  # holds the attributes in v1beta1


class SliceSpec(Part, frozen=True):
    devices: list[SliceDevice] | None = None


class ResourceSlice(Object, frozen=True):
    spec: SliceSpec = field(default_factory=SliceSpec)
