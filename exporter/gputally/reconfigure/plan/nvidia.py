"""Planning for a node under NVIDIA's device plugin."""

import contextlib
import re

from gputally.reconfigure import ControlError, mig_config, plugin_config, vgpu_config
from gputally.reconfigure.change import Step
from gputally.reconfigure.components import TITLES, Component
from gputally.reconfigure.geometry import GEOMETRIES, Layout, geometry_of, is_sliced
from gputally.reconfigure.objects import Node, Ref
from gputally.reconfigure.outcome import (
    GPU,
    MPS_CAPABLE,
    PRODUCT,
    Outcome,
    devices,
    mismatches,
    nvidia_outcome,
    same_instances,
)
from gputally.reconfigure.plan.plans import Edit, Plan, Wiring, check_editable
from gputally.reconfigure.setups import OPERATORS_MIG_CONFIG_MAP, NvidiaSetup, generated_config_map
from gputally.reconfigure.target import Target
from gputally.sharing.reconfiguration import MIG_STATE_LABEL

PLUGIN_CONFIG_MAP = "gputally-device-plugin-config"
MIG_CONFIG_MAP = "gputally-mig-config"
MPS_CLIENTS, MPS_CLIENTS_BEFORE_TURING = 48, 16
_BEFORE_TURING = re.compile(r"\b(G?V100S?|P100|P40?|M[146]0|K[248]0)\b")


class NvidiaPlanner:
    def __init__(self, setup: NvidiaSetup, target: Target, plan: Plan) -> None:
        self._setup, self._target, self._plan = setup, target, plan
        self._survey, self._node = setup.survey, setup.node

    def steps(self) -> tuple[Outcome, list[Step]]:
        target, setup = self._target, self._setup
        if target.mode == "mps":
            self._check_mps()
        layouts = self._layouts()
        strategy = self._strategy(layouts)
        config = plugin_config.sharing(
            setup.config.strategy if setup.pinned_strategy else strategy,
            "mps" if target.mode == "mps" else "time-slicing",
            devices(layouts, strategy),
            target.replicas,
            target.rename,
        )
        wanted = nvidia_outcome(layouts, config, strategy)
        mig = self._mig_steps(layouts)
        plugin = [] if self._config_gives(wanted, layouts) else [self._plugin_step(config)]
        if not mig and not plugin and (drift := mismatches(wanted, setup.view)):
            self._plan.notes.append(f"this is configured already, but {drift[0]}")
            label = self._node.label(plugin_config.LABEL)
            plugin = [Step("plugin", label, label, setup.plugin_config_map)]
        # The MPS daemon must be gone before MIG comes on, and MIG off before the daemon starts.
        # Strategy mixed serves any layout, so it comes before a layout and goes after one.
        plugin_first = not wanted.is_mps and (setup.config.method == "mps" or strategy == "mixed")
        return wanted, plugin + mig if plugin_first else mig + plugin

    def _check_mps(self) -> None:
        capability = [self._node.label(f"{GPU}.compute.{each}") for each in ("major", "minor")]
        if all(map(str.isdecimal, capability)):
            is_old = tuple(map(int, capability)) < (7, 5)
        else:
            is_old = any(map(_BEFORE_TURING.search, self._setup.models))
        most = MPS_CLIENTS_BEFORE_TURING if is_old else MPS_CLIENTS
        if (self._target.replicas or 0) > most:
            raise ControlError(
                f"MPS serves at most {most} clients on its cards; use fewer replicas"
            )
        if not self._node.label(PRODUCT) or all(e.role != "mps" for e in self._setup.view.known):
            raise ControlError(
                "MPS needs NVIDIA's MPS daemon and GPU feature discovery; "
                "install the device plugin 0.15 or later, with both"
            )

    def _layouts(self) -> tuple[Layout, ...]:
        target, setup = self._target, self._setup
        if target.mode != "mig":
            return (None,) * len(setup.models)
        self._manager()
        if target.mig_config:
            layouts = mig_config.resolve(setup.catalogue, target.mig_config, setup.models)
        else:
            layouts = target.layouts(len(setup.models))
        for index, (model, layout) in enumerate(zip(setup.models, layouts, strict=True)):
            if layout is None:
                continue
            if not (geometry := geometry_of(model)):
                known = ", ".join(each.name for each in GEOMETRIES)
                raise ControlError(
                    f"card {index} ({model}) is no known MIG card; those are {known}"
                )
            try:
                geometry.check(layout)
            except ControlError as error:
                raise ControlError(f"card {index}: {error}") from error
        return layouts

    def _manager(self) -> Component:
        if not self._setup.manager:
            raise ControlError(
                "no mig-manager serves it; that needs MIG-capable cards and migManager.enabled=true"
            )
        return self._setup.manager

    def _strategy(self, layouts: tuple[Layout, ...]) -> str:
        asked, pinned = self._target.mig_strategy, self._setup.pinned_strategy
        method = "mps" if self._target.mode == "mps" else "none"

        def objection(strategy: str) -> str:
            try:
                nvidia_outcome(layouts, plugin_config.PluginConfig(method=method), strategy)
            except ControlError as error:
                return str(error)
            return ""

        kept = self._setup.strategy
        usable = next((each for each in (kept, "mixed", "none") if not objection(each)), "")
        if not usable:
            raise ControlError(f"{objection('mixed')}; ask for at least one")
        chosen = asked or pinned or usable
        if asked and objection(asked):
            raise ControlError(f"{objection(asked)}; ask for strategy {usable} or another layout")
        if pinned and (objection(pinned) or chosen != pinned):
            raise ControlError(
                f"{objection(pinned) or f'it would need MIG strategy {asked}'}, and the plugin "
                f"runs with {pinned} on every node. Changing that renames the resources of all "
                f"MIG nodes, so it is left to you: set the Helm value mig.strategy (migStrategy "
                f"in the plugin's own chart) to {asked or usable}, or unset it to choose by node"
            )
        return chosen

    def _config_gives(self, wanted: Outcome, layouts: tuple[Layout, ...]) -> bool:
        setup = self._setup
        if setup.plugin_text is None or self._target.mig_strategy not in ("", setup.strategy):
            return False
        with contextlib.suppress(ControlError):
            return nvidia_outcome(layouts, setup.config, setup.strategy) == wanted
        return False

    def _plugin_step(self, config: plugin_config.PluginConfig) -> Step:
        setup = self._setup
        key, text = plugin_config.render(config, setup.plugin_text or "")
        present, given = setup.plugin_config_map, self._survey.cluster.overrides.plugin_config_map
        ref = present
        if not ref or given not in ("", ref.name):
            ref = Ref(setup.plugin.namespace, given or PLUGIN_CONFIG_MAP)
        carried = self._survey.data(present) if ref != present else {}
        data = carried | self._survey.data(ref)
        if data.get(key, text) != text:
            raise ControlError(f"key {key} of {ref} was edited by hand; remove that key")
        if setup.default_key(data) != setup.default_key(data | {key: text}):
            raise ControlError(
                f"nodes without a label use {ref} only while it has a single key; "
                "name that key in the plugin's Helm value config.default"
            )
        if ref != present:
            self._wire(setup.plugin, "devicePlugin", ref)
            self._check_plugin_restarts(ref, data, carried)
        if key not in self._survey.data(ref) or ref != present:
            check_editable(self._survey, ref, self._plan)
            self._plan.edits.append(Edit(ref, lambda data: carried | data | {key: text}))
        return Step("plugin", self._node.label(plugin_config.LABEL), key, ref)

    def _check_plugin_restarts(
        self, ref: Ref, data: dict[str, str], carried: dict[str, str]
    ) -> None:
        """Once the operator is pointed at `ref`, each node must come back as it is now."""
        policy = self._survey.policy
        default = policy.setting("devicePlugin", "config", "default") if policy else ""
        for node in () if self._setup.plugin.assumed else self._survey.nodes:
            key = node.label(plugin_config.LABEL) or default
            if node.label(MPS_CAPABLE) == "true":
                raise ControlError(
                    f"pointing the operator at {ref} would restart the MPS daemon of {node.name} "
                    "under its clients; leave out --plugin-configmap"
                )
            if key and (key not in carried or carried[key] != data[key]):
                raise ControlError(
                    f"pointing the operator at {ref} would change or break {node.name}, which "
                    f"selects the config {key}; remove that label or default first"
                )

    def _mig_steps(self, layouts: tuple[Layout, ...]) -> list[Step]:
        setup, real = self._setup, self._setup.view.real_layouts
        sliced = is_sliced(layouts)
        agrees = all(map(same_instances, real, layouts)) if real else setup.shows_mig == sliced
        settled = not setup.mig_name or self._node.label(MIG_STATE_LABEL) == "success"
        if setup.layouts == layouts and agrees and (settled or not sliced):
            return []
        self._manager()
        if not setup.mig_name and setup.shows_mig and not setup.plugin.assumed:
            raise ControlError(
                f"its MIG instances were not made by mig-manager, so they could not be restored; "
                f"set its label {mig_config.LABEL} to a config that describes them"
            )
        if self._node.label(MIG_STATE_LABEL) == "failed":
            self._plan.notes.append(f"{setup.mig_name} had failed, so a rollback may fail too")
        before = setup.mig_name or mig_config.DISABLED  # the label must never be removed
        names = (self._target.mig_config, before, mig_config.DISABLED, *setup.catalogue)
        for name in names:
            if mig_config.try_resolve(setup.catalogue, name, setup.models) == layouts:
                if before in setup.catalogue or setup.mig_name:
                    return [Step("mig", before, name, setup.mig_config_map)]
                return [Step("mig", before, name, self._add_mig_configs({}))]
        name, entries = mig_config.render(layouts)
        if name in setup.catalogue:
            raise ControlError(f"MIG config {name} is not what its name says; remove it")
        return [Step("mig", before, name, self._add_mig_configs({name: entries}))]

    def _add_mig_configs(self, configs: mig_config.Catalogue) -> Ref:
        manager, present = self._manager(), self._setup.mig_config_map
        given = self._survey.cluster.overrides.mig_config_map
        ref = present
        if not ref or given not in ("", ref.name):
            ref = Ref(manager.namespace, given or MIG_CONFIG_MAP)
        configs = dict([mig_config.render([None])]) | configs
        if ref != present:  # a custom ConfigMap replaces all the built-in configs
            self._wire(manager, "migManager", ref)
            carried = self._setup.catalogue if present else self._built_in(manager.namespace)
            configs |= carried
            self._check_manager_restarts(ref, configs)
        check_editable(self._survey, ref, self._plan)

        def add(data: dict[str, str]) -> dict[str, str]:
            return data | {mig_config.KEY: mig_config.extend(data.get(mig_config.KEY, ""), configs)}

        self._plan.edits.append(Edit(ref, add))
        return ref

    def _built_in(self, namespace: str) -> mig_config.Catalogue:
        def read(ref: Ref) -> mig_config.Catalogue:
            return mig_config.parse(self._survey.data(ref).get(mig_config.KEY, ""))

        nodes = [each.name for each in self._survey.nodes if each.label(mig_config.LABEL)]
        generated = mig_config.merge(read(generated_config_map(namespace, each)) for each in nodes)
        return read(Ref(namespace, OPERATORS_MIG_CONFIG_MAP)) | generated

    def _check_manager_restarts(self, ref: Ref, carried: mig_config.Catalogue) -> None:
        """A mig-manager that starts applies its node's label, with no regard for running jobs."""
        existing = mig_config.parse(self._survey.data(ref).get(mig_config.KEY, ""))
        for node in () if self._setup.plugin.assumed else self._survey.nodes:
            name = node.label(mig_config.LABEL)
            if not name or not self._manager().serves(node, ()):
                continue
            if node.label(MIG_STATE_LABEL) != "success":
                fault = f"whose config {name} has not succeeded; put that right first"
            elif _cuts_on_demand(node):
                fault = (
                    "whose instances HAMi made; label it nvidia.com/gpu.deploy.mig-manager=false"
                )
            elif name not in carried or existing.get(name, carried[name]) != carried[name]:
                fault = f"whose config {name} would differ there; make the two agree"
            else:
                continue
            raise ControlError(
                f"pointing the operator at {ref} would restart mig-manager on {node.name}, {fault}"
            )

    def _wire(self, component: Component, section: str, ref: Ref) -> None:
        policy = self._survey.policy
        if component.assumed and not policy:
            self._plan.notes.append(f"{TITLES[component.role]} must be pointed at ConfigMap {ref}")
            return
        if not policy or not (
            component.assumed or component.daemon_set.owner.kind == "ClusterPolicy"
        ):
            raise ControlError(
                f"{TITLES[component.role]} does not read {ref}, and no GPU Operator manages it; "
                "create a ConfigMap, and mount it through that chart (the plugin's config.name)"
            )
        wiring = Wiring(policy, section, ref)
        self._plan.wirings.append(wiring)
        self._plan.notes.append(
            f"cluster-wide: {wiring} in ClusterPolicy {policy.name} restarts "
            f"{TITLES[component.role]} on every node, and stays after a rollback"
        )
        if policy.deployed_by:
            self._plan.notes.append(
                f"{policy.deployed_by} manages ClusterPolicy {policy.name}, and would revert that; "
                f"set the value {wiring} there too"
            )


def _cuts_on_demand(node: Node) -> bool:
    cards = (*vgpu_config.registered(node, "hami"), *vgpu_config.registered(node, "volcano"))
    return any(each.mode == "mig" for each in cards)
