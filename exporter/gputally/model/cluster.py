"""What Kubernetes says: pods, the node, and the devices that the kubelet handed out."""

from typing import Literal

from gputally.model import Record


class Container(Record, frozen=True):
    name: str
    kind: Literal["init", "sidecar", "regular", "ephemeral"] = "regular"
    limits: dict[str, int] = {}  # extended resources only
    env: dict[str, str] = {}  # only the variables that an allocator asks for; never exposed
    ids: tuple[str, ...] = ()  # of the current and the previous run
    completed: bool = False  # a plain init container that has done its work


class Owner(Record, frozen=True):
    api_version: str
    kind: str
    name: str


class Pod(Record, frozen=True):
    uid: str
    namespace: str
    name: str
    containers: tuple[Container, ...] = ()  # init containers first, as in the spec
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner: Owner | None = None
    host_pid: bool = False
    static_uid: str = ""  # a static pod's cgroup carries this, not its mirror's UID
    admitted: bool = False
    started_at: float | None = None
    ended_at: float | None = None


class Metadata(Record, frozen=True):
    """The labels and annotations of a node or a namespace."""

    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class ClaimedDevice(Record, frozen=True):
    """One device of a DRA claim."""

    namespace: str
    claim: str
    driver: str
    device: str


class Grant(Record, frozen=True):
    """What the kubelet gave one container."""

    device_ids: dict[str, tuple[str, ...]] = {}  # by resource name
    claimed: tuple[ClaimedDevice, ...] = ()


class PodGrants(Record, frozen=True):
    containers: dict[str, Grant]
    final: bool  # listed after the pod's admission, so nothing more is to come


class ClaimSharing(Record, frozen=True):
    """How a DRA claim configures one of its devices."""

    admin_access: bool = False
    strategy: str = ""
    thread_percent: float | None = None
    memory_limit: int | None = None
    memory_limit_by_device: dict[str, int] = {}  # by UUID, or by position in the claim
    position: int = 0


class Cluster(Record, frozen=True):
    """All that is known of this node's part of the cluster at one moment."""

    node: Metadata | None = None
    pods: dict[str, Pod] = {}  # by UID, with those that ended lately
    namespaces: dict[str, Metadata] = {}
    allocatable: dict[str, tuple[str, ...]] | None = None  # device IDs by resource name
    grants: dict[str, PodGrants] = {}  # by pod UID
    dra_uuids: dict[str, str] = {}  # by device name
    claims: dict[ClaimedDevice, ClaimSharing] = {}
