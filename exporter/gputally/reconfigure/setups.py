"""What is configured for a node: its labels, and the ConfigMaps that its components mount."""

import functools
import re

from msgspec.structs import replace

from gputally.model import MIB
from gputally.model.text import as_text
from gputally.reconfigure import ControlError, mig_config, plugin_config, vgpu_config
from gputally.reconfigure.cluster import NodeView, Survey
from gputally.reconfigure.components import PLUGIN_CONFIG_DIRECTORY
from gputally.reconfigure.geometry import Layout, is_sliced
from gputally.reconfigure.objects import Ref
from gputally.reconfigure.outcome import (
    GPU,
    PRODUCT,
    Outcome,
    in_effect,
    labelled_config,
    nvidia_outcome,
    vgpu_outcome,
)
from gputally.reconfigure.target import MAX_CARDS

OPERATORS_MIG_CONFIG_MAP = "default-mig-parted-config"


def generated_config_map(namespace: str, node: str) -> Ref:
    """Where mig-manager 0.14 and later shows the configs that it derived from the hardware."""
    return Ref(namespace, f"{node}-mig-config")


class NvidiaSetup:
    def __init__(self, survey: Survey, view: NodeView) -> None:
        self.survey, self.view, self.node = survey, view, view.node
        self.plugin = view.plugin
        self.manager = view.components.get("mig-manager")
        # The plugin's flag or variable beats its config file, on every node.
        self.pinned_strategy = self.plugin.setting("MIG_STRATEGY", "--mig-strategy")

    @functools.cached_property
    def plugin_config_map(self) -> Ref | None:
        """None without config-manager, and then the node's label does nothing."""
        directory = self.plugin.setting("CONFIG_FILE_SRCDIR").rstrip("/") or PLUGIN_CONFIG_DIRECTORY
        given = Ref(self.plugin.namespace, self.survey.cluster.overrides.plugin_config_map)
        if given in self.plugin.config_maps():
            return given
        return next(iter(self.plugin.config_maps(directory)), None)

    def default_key(self, data: dict[str, str]) -> str:
        """The key of a node without the label."""
        fallbacks = self.plugin.setting("FALLBACK_STRATEGIES").split(",")
        if default := self.plugin.setting("DEFAULT_CONFIG"):
            return default
        if "named" in fallbacks and "default" in data:
            return "default"
        return next(iter(data)) if "single" in fallbacks and len(data) == 1 else ""

    @property
    def plugin_key(self) -> str:
        if not self.plugin_config_map:
            return ""
        data = self.survey.data(self.plugin_config_map)
        return self.node.label(plugin_config.LABEL) or self.default_key(data)

    @property
    def plugin_text(self) -> str | None:
        """None if its key is missing."""
        key = self.plugin_key
        return self.survey.data(self.plugin_config_map).get(key) if key else ""

    @functools.cached_property
    def config(self) -> plugin_config.PluginConfig:
        if self.plugin.assumed and not self.plugin_text:
            return labelled_config(self.node)
        return plugin_config.parse(self.plugin_text or "")

    @property
    def strategy(self) -> str:
        return self.pinned_strategy or self.config.strategy or "none"

    @functools.cached_property
    def mig_config_map(self) -> Ref | None:
        """None while mig-manager uses the operator's own, where an edit would not last."""
        if not self.manager:
            return None
        mounted = self.manager.config_maps()
        given = Ref(self.manager.namespace, self.survey.cluster.overrides.mig_config_map)
        if given in mounted and given.name != OPERATORS_MIG_CONFIG_MAP:
            return given
        custom = (each for each in mounted if each.name != OPERATORS_MIG_CONFIG_MAP)
        return next((each for each in custom if mig_config.KEY in self.survey.data(each)), None)

    @functools.cached_property
    def catalogue(self) -> mig_config.Catalogue:
        if not self.manager:
            return {}
        namespace = self.manager.namespace
        data = (
            self.survey.data(self.mig_config_map)
            or self.survey.data(generated_config_map(namespace, self.node.name))
            or self.survey.data(Ref(namespace, OPERATORS_MIG_CONFIG_MAP))
        )
        if self.manager.assumed and not data:
            return mig_config.usual()
        return mig_config.parse(data.get(mig_config.KEY, ""))

    @property
    def mig_name(self) -> str:
        return self.node.label(mig_config.LABEL) if self.manager else ""

    @property
    def shows_mig(self) -> bool:
        if self.view.real_layouts:
            return is_sliced(self.view.real_layouts)
        offered = any("/mig-" in each for each in self.node.capacity)
        return offered or "-MIG-" in self.node.label(PRODUCT)

    @functools.cached_property
    def models(self) -> tuple[str, ...]:
        """Of each card: from the agent, or else from GPU feature discovery's labels."""
        if self.view.cards:
            return tuple(as_text(each.model) for each in self.view.cards)
        product, count = self.node.label(PRODUCT), self.node.label(f"{GPU}.count")
        model = re.sub("(-MIG-.*|-SHARED)$", "", product)
        if product and not count and not self.shows_mig:
            replicas = labelled_config(self.node).replicas.get(GPU, 1)
            count = str(sum(self.node.capacity.values()) // replicas)
        if count.isdecimal() and 0 < int(count) <= MAX_CARDS and "-MIG-" not in product:
            return (model,) * int(count)
        # Under strategy single the label counts instances, so the config must tell the cards.
        for cards in range(1, MAX_CARDS + 1) if "-MIG-" in product else ():
            layouts = mig_config.try_resolve(self.catalogue, self.mig_name, (model,) * cards)
            if layouts and str(sum(len(each or ()) for each in layouts)) == count:
                return (model,) * cards
        raise ControlError(
            "neither an agent nor its labels say which cards it has; "
            "run the gputally agent there, or GPU feature discovery"
        )

    @functools.cached_property
    def layouts(self) -> tuple[Layout, ...] | None:
        """As configured; None if nothing says."""
        if self.mig_name and self.mig_name != mig_config.DISABLED:
            return mig_config.try_resolve(self.catalogue, self.mig_name, self.models)
        return None if self.shows_mig and not self.mig_name else (None,) * len(self.models)

    def configured(self) -> Outcome:
        """What the configuration leads to. One that cannot work is a ControlError."""
        if self.plugin_text is None:
            raise ControlError(
                f"{self.plugin_config_map} has no key {self.plugin_key}, "
                "so the plugin cannot start again; apply a mode"
            )
        layouts = self.layouts
        if layouts is None and self.mig_name:
            layouts = mig_config.resolve(self.catalogue, self.mig_name, self.models)
        if not (layouts := layouts or self.view.real_layouts):
            return in_effect(self.view)
        return nvidia_outcome(layouts, self.config, self.strategy)


class VgpuSetup:
    def __init__(self, survey: Survey, view: NodeView) -> None:
        self.survey, self.view, self.node = survey, view, view.node
        self.plugin = view.plugin
        self.cards = vgpu_config.registered(self.node, self.plugin.role)

    @functools.cached_property
    def config_map(self) -> Ref:
        given = self.survey.cluster.overrides.hami_config_map
        candidates = [Ref(self.plugin.namespace, given)] if given else self.plugin.config_maps()
        for each in candidates:
            if vgpu_config.KEY in self.survey.data(each) or self.plugin.assumed:
                return each
        raise ControlError(
            f"found no ConfigMap with {vgpu_config.KEY} for {self.plugin.daemon_set.ref}; "
            "name it with --hami-configmap"
        )

    @functools.cached_property
    def entry(self) -> str:
        text = self.survey.data(self.config_map).get(vgpu_config.KEY, "")
        return vgpu_config.entry_of(text, self.node.name)

    @property
    def split_is_a_flag(self) -> bool:
        return self.plugin.role == "volcano" and (self.plugin.version or (1, 12)) < (1, 12)

    def outcome(self, settings: vgpu_config.Settings) -> Outcome:
        """What is not set is taken to stay as it is."""
        cards = len(self.cards or self.view.cards)
        if not cards:
            raise ControlError("its plugin has registered no card; read that pod's log")
        now = self.cards[0] if self.cards else None
        mode = settings.mode or (now.mode if now else vgpu_config.DEFAULT_MODE)
        kept = now.split if now and now.mode != "mig" else vgpu_config.DEFAULT_SPLIT
        if self.split_is_a_flag:
            flag = self.plugin.setting("", "--device-split-count")
            split = int(flag) if flag.isdecimal() else kept
        else:
            split = settings.split or kept
        scaled = self.plugin.role == "hami" and settings.memory_scaling
        memory = tuple(int(mib * settings.memory_scaling) for mib in self._memory_mib if scaled)
        outcome = vgpu_outcome(self.view, as_text(mode), split, cards)
        if mode == "mig":
            return outcome
        return replace(outcome, memory_mib=memory, layouts=(None,) * len(self.view.cards) or None)

    @property
    def _memory_mib(self) -> list[int]:
        sizes = [each.memory_total_bytes for each in self.view.cards]
        return [each // MIB for each in sizes if each] if all(sizes) else []

    def configured(self) -> Outcome:
        return self.outcome(vgpu_config.settings_of(self.entry))


def setup_of(survey: Survey, view: NodeView) -> NvidiaSetup | VgpuSetup:
    return (NvidiaSetup if view.plugin.role == "nvidia" else VgpuSetup)(survey, view)
