"""Finding the DaemonSets that serve a node. Installs rename them, so they are known by role."""

import re
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from gputally.reconfigure import ControlError
from gputally.reconfigure.objects import DaemonSet, Node, Pod, Ref

Role = Literal["nvidia", "discovery", "mps", "mig-manager", "hami", "volcano"]
PLUGINS: tuple[Role, ...] = ("nvidia", "hami", "volcano")
TITLES: dict[Role, str] = {
    "nvidia": "NVIDIA's device plugin",
    "discovery": "GPU feature discovery",
    "mps": "the MPS daemon",
    "mig-manager": "mig-manager",
    "hami": "HAMi's device plugin",
    "volcano": "Volcano's device plugin",
}
PLUGIN_CONFIG_DIRECTORY = "/available-configs"

# Sought in the pods' `app`, `name` and component labels and in the containers' names. The order
# matters: NVIDIA's chart gives the plugin's labels to all its pods.
_SIGNS: dict[Role, str] = {
    "hami": "hami-device-plugin",
    "volcano": "volcano-(vgpu-)?device-plugin",
    "mps": "mps-control-daemon",
    "discovery": "gpu-feature-discovery",
    "mig-manager": "nvidia-mig-manager",
    "nvidia": "nvidia-device-plugin(?!-validator)",
}
_SIGN_LABELS = ("app", "name", "app.kubernetes.io/component")


class Overrides(NamedTuple):
    """What is discovered unless it is given."""

    namespaces: tuple[str, ...] = ()
    plugin_config_map: str = ""
    mig_config_map: str = ""
    hami_config_map: str = ""


class Component(NamedTuple):
    role: Role
    daemon_set: DaemonSet
    assumed: bool = False  # not found, so there is nothing to drive

    @property
    def namespace(self) -> str:
        return self.daemon_set.metadata.namespace

    def owns(self, pod: Pod) -> bool:
        owner = pod.owner
        return owner.kind == "DaemonSet" and (pod.ref.namespace, owner.name) == self.daemon_set.ref

    def serves(self, node: Node, pods: Iterable[Pod]) -> bool:
        """Also between two of its pods, and while the operator has paused it there."""
        spec = self.daemon_set.spec.template.spec
        selector = spec.node_selector
        gated = any(key.startswith("nvidia.com/gpu.deploy.") for key in selector)
        picks_nodes = not spec.affinity and any("kubernetes.io/" not in key for key in selector)
        matches = all(
            node.label(key) == value or "paused-for-" in node.label(key)
            for key, value in selector.items()
        )
        return self.assumed or any(map(self.owns, pods)) or ((gated or picks_nodes) and matches)

    def setting(self, variable: str, flag: str = "") -> str:
        """From a flag or, failing that, the environment of any of its containers."""
        containers = self.daemon_set.spec.template.spec.all_containers
        words = " ".join(word for each in containers for word in each.command + each.args)
        if flag and (match := re.search(rf"{flag}[= ](\S+)", words)):
            return match[1]
        return next((v.value for each in containers for v in each.env if v.name == variable), "")

    def config_maps(self, mounted_at: str = "") -> list[Ref]:
        spec = self.daemon_set.spec.template.spec
        mounts = (mount for each in spec.all_containers for mount in each.volume_mounts)
        there = {each.name for each in mounts if each.mount_path.rstrip("/") == mounted_at}
        return [
            Ref(self.namespace, each.config_map.name)
            for each in spec.volumes
            if each.config_map and (not mounted_at or each.name in there)
        ]

    @property
    def version(self) -> tuple[int, int] | None:
        for each in self.daemon_set.spec.template.spec.containers:
            if match := re.search(r":v?([0-9]+)\.([0-9]+)[^/]*$", each.image.partition("@")[0]):
                return int(match[1]), int(match[2])
        return None


def find_components(
    daemon_sets: Iterable[DaemonSet], namespaces: Collection[str]
) -> list[Component]:
    found = [
        Component(role, each)
        for each in daemon_sets
        if (not namespaces or each.metadata.namespace in namespaces) and (role := _role_of(each))
    ]
    # Any tenant can copy a label, but the host's directories, which these need, take privilege.
    privileged = [
        each
        for each in found
        if any(volume.host_path for volume in each.daemon_set.spec.template.spec.volumes)
    ]
    trusted = {each.namespace for each in privileged or found}
    return [each for each in found if each.namespace in trusted]


def _role_of(daemon_set: DaemonSet) -> Role | None:
    template = daemon_set.spec.template
    names = [template.metadata.labels.get(key, "") for key in _SIGN_LABELS]
    names += (each.name for each in template.spec.containers)
    return next((role for role, sign in _SIGNS.items() if re.search(sign, " ".join(names))), None)


def serving(
    components: Iterable[Component], node: Node, pods: Collection[Pod]
) -> dict[Role, Component]:
    found: dict[Role, Component] = {}
    for each in components:
        if each.serves(node, pods) and found.setdefault(each.role, each) is not each:
            raise ControlError(
                f"both {found[each.role].daemon_set.ref} and {each.daemon_set.ref} look like "
                f"{TITLES[each.role]}; remove one, or choose with --component-namespace"
            )
    return found
