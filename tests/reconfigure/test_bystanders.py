"""No plan changes what a node resolves to before it is drained, whatever the fleet.

What is written comes from the plan's manifests, and what it means from `upstream`.
"""

import functools
import json
from typing import NamedTuple

import msgspec
import pytest
import yaml
from hypothesis import event, given, settings
from hypothesis import strategies as st

from gputally.clients.agents import NodeReading
from gputally.reconfigure.components import find_components
from gputally.reconfigure.objects import ClusterPolicy, ConfigMap, DaemonSet, Node
from gputally.reconfigure.plan.manifests import revisions
from gputally.reconfigure.plan.planning import make_plans
from gputally.reconfigure.state import ClusterState, NodeView
from gputally.reconfigure.target import Target
from gputally.simulator.hardware import Model, make_cards
from tests.reconfigure import daemons, installs, upstream
from tests.reconfigure.cards import PROFILES, UNHEARD_OF, most_instances
from tests.reconfigure.installs import N

A100_40, H100, A30, T4 = "NVIDIA A100-PCIE-40GB", "NVIDIA H100 80GB HBM3", "NVIDIA A30", "Tesla T4"
A100_80 = "NVIDIA A100-SXM4-80GB"
NAMESPACE = "gpu-operator"
load = functools.cache(yaml.safe_load)
generated_configs = functools.cache(upstream.generated_configs)


class Host(NamedTuple):
    models: tuple[str, ...]
    mig: str = "all-disabled"
    config: str = ""
    has_discovery: bool = True
    generates: bool = True  # under an old driver, mig-manager takes the operator's static file


class Fleet:
    """Nodes gpu-0, gpu-1 and so on, at rest under the GPU Operator."""

    def __init__(self, hosts, config_maps=(), plugin_map="", default=""):
        self.hosts = {f"gpu-{number}": host for number, host in enumerate(hosts)}
        self.config_maps = {"default-mig-parted-config": {"config.yaml": installs.BUILT_IN}}
        self.config_maps.update(config_maps)
        for name, host in self.hosts.items():
            if host.generates:
                own = {"config.yaml": generated_configs(host.models)}
                self.config_maps[f"{name}-mig-config"] = own
        self.spec = {
            "mig": {"strategy": "mixed"},
            "devicePlugin": {
                "config": {"name": plugin_map, "default": default},
                "version": "v0.17",
            },
            "migManager": {"config": {"name": ""}},
        }

    def resolved(self, name):
        """The layouts that mig-manager would apply to each card, and the plugin's config."""
        host, plugin = self.hosts[name], self.spec["devicePlugin"]["config"]
        own = f"{name}-mig-config" if host.generates else "default-mig-parted-config"
        source = self.spec["migManager"]["config"]["name"] or own
        entries = load(self.config_maps[source]["config.yaml"])["mig-configs"].get(host.mig)
        layouts = entries and upstream.applied_layouts(entries, host.models)
        if not plugin["name"]:
            return layouts, {}
        files = self.config_maps[plugin["name"]]
        try:
            key = upstream.selected_key(files, host.config, plugin["default"], "empty")
        except upstream.NoConfigError:
            return layouts, None
        return layouts, load(files[key]) if key else {}

    def _node(self, name):
        host, (layouts, config) = self.hosts[name], self.resolved(name)
        cards = make_cards(name, [Model(model, 1) for model in host.models])
        for card, applied in zip(cards, layouts, strict=True):
            daemons.set_layout(card, applied[-1] if applied else None)
        config = (config or {}) | {"strategy": "mixed"}
        offered = {
            shown: n * replicas for n, replicas, _, shown in daemons.offer(cards, config).values()
        }
        labels = {f"{N}gpu.deploy.{gate}": "true" for gate in ("device-plugin", "mig-manager")}
        labels |= {f"{N}mig.config": host.mig, daemons.STATE: "success"}
        labels |= {f"{N}device-plugin.config": host.config}
        labels |= daemons.discovery_labels(cards, config) if host.has_discovery else {}
        manifest = {
            "metadata": {"name": name, "labels": labels},
            "status": {"allocatable": offered},
        }
        return msgspec.convert(manifest, Node)

    def _state(self):
        def decoded(manifest, shape):
            metadata = manifest["metadata"] | {"namespace": NAMESPACE}
            return msgspec.convert(manifest | {"metadata": metadata}, shape)

        policy = {"metadata": {"name": "cluster-policy", "uid": "1"}, "spec": self.spec}
        operands = installs.operands(policy).values()
        components = find_components([decoded(operand, DaemonSet) for operand in operands], ())
        config_maps = [
            decoded({"metadata": {"name": name}, "data": data}, ConfigMap)
            for name, data in self.config_maps.items()
        ]
        nodes = list(map(self._node, self.hosts))
        return ClusterState(
            components,
            {config_map.ref: config_map for config_map in config_maps},
            {node.name: NodeView(node, [], NodeReading(node.name), components) for node in nodes},
            msgspec.convert(policy, ClusterPolicy),
            nodes,
        )

    def write(self, targets):
        """Plans, and writes all but the nodes' labels. Returns the refusals instead, if any."""
        state = self._state()
        plans = make_plans(state, targets)
        if refusals := [plan.refusal for plan in plans if plan.refusal]:
            return refusals
        for manifest in (revision.after for revision in revisions(state, plans)):
            if manifest["kind"] == "ConfigMap":
                self.config_maps[manifest["metadata"]["name"]] = manifest["data"]
            for section, values in manifest.get("spec", {}).items():
                self.spec[section]["config"].update(values["config"])
        return []


def layout_target(models, replicas=None):
    return Target("mig", layout=(f"0=1x{min(most_instances(models[0]))}",), replicas=replicas)


def mig_names(models):
    return sorted(load(generated_configs(models))["mig-configs"].keys() - {"all-enabled"})


# Few models, so that nodes share them and their profiles' names collide.
MODELS = st.sampled_from([A100_40, H100, A30]) | st.sampled_from([*PROFILES, UNHEARD_OF])
LIKE_CARDS = st.builds(lambda model, count: (model,) * count, MODELS, st.integers(1, 3))
CARDS = LIKE_CARDS | st.tuples(MODELS, MODELS | st.just(T4))
SLICED = {
    "version": "v1",
    "sharing": {"timeSlicing": {"resources": [{"name": f"{N}gpu", "replicas": 3}]}},
}
PLUGIN_CONFIGS = {"sliced": json.dumps(SLICED), "whole": "version: v1\nflags: {}"}
OLD_DRIVERS = [
    Host((A100_80,), "all-balanced", generates=False),
    Host((A100_80, A30), "all-balanced", generates=False),
    Host((A100_80, H100), "all-3g.40gb", generates=False),
]
STALE_MIG = "version: v1\nmig-configs: {all-balanced: [{devices: all, mig-enabled: false}]}"


def sometimes(draw, value, otherwise):
    return draw(st.sampled_from([otherwise] * 5 + [value]))


@st.composite
def requests(draw):
    is_wired, hosts = draw(st.booleans()), []
    for models in [draw(LIKE_CARDS), *draw(st.lists(CARDS, min_size=1, max_size=4))]:
        mig = draw(st.just("all-balanced") | st.sampled_from(mig_names(models)))
        config = draw(st.sampled_from(["", *PLUGIN_CONFIGS])) if is_wired else ""
        hosts.append(
            Host(models, mig, sometimes(draw, "sliced", config), sometimes(draw, False, True))
        )
    hosts += draw(st.lists(st.sampled_from(OLD_DRIVERS), max_size=1))
    config_maps = {"plugin-configs": PLUGIN_CONFIGS}
    config_maps |= sometimes(draw, {"gputally-mig-config": {"config.yaml": STALE_MIG}}, {})
    config_maps |= sometimes(draw, {"gputally-device-plugin-config": PLUGIN_CONFIGS}, {})
    fleet = Fleet(hosts, config_maps, "plugin-configs" * is_wired, sometimes(draw, "sliced", ""))
    targets = {}
    for name in ["gpu-0", *sometimes(draw, ["gpu-1"], [])]:
        models = fleet.hosts[name].models
        choices = [
            layout_target(models),
            layout_target(models, replicas=2),
            Target("mig", mig_config=draw(st.sampled_from(mig_names(models)))),
            Target("time-slicing", replicas=4),
        ]
        targets[name] = draw(st.sampled_from(choices))
    return fleet, targets


@settings(max_examples=120)
@given(requests())
def test_every_node_resolves_as_before_or_the_plan_is_refused(asked):
    fleet, targets = asked
    before = {name: fleet.resolved(name) for name in fleet.hosts}
    refusals = fleet.write(targets)
    event(refusals[0].code if refusals else f"wired: {fleet.spec['migManager']['config']['name']}")
    assert {name: fleet.resolved(name) for name in fleet.hosts} == before


@settings(max_examples=40)
@given(st.lists(st.sampled_from(sorted(PROFILES)), min_size=2, max_size=4), st.data())
def test_known_cards_are_never_refused_and_each_keeps_all_its_named_configs(models, data):
    hosts = [
        Host((model,) * 2, data.draw(st.sampled_from(mig_names((model,))))) for model in models
    ]
    fleet = Fleet(hosts)
    assert fleet.write({"gpu-0": layout_target(models)}) == []
    written = load(fleet.config_maps["gputally-mig-config"]["config.yaml"])["mig-configs"]
    for model in models:
        for name, entries in load(generated_configs((model,)))["mig-configs"].items():
            meant = upstream.applied_layouts(entries, [model])
            assert upstream.applied_layouts(written[name], [model]) == meant, (model, name)


@pytest.mark.parametrize(
    "bystander",
    [Host((UNHEARD_OF,), "all-balanced"), Host((H100,), "all-balanced", has_discovery=False)],
    ids=["a new model", "no labels"],
)
def test_a_card_that_cannot_be_filtered_on_refuses_the_plan(bystander):
    fleet = Fleet([Host((A100_40,)), bystander])
    [refusal] = fleet.write({"gpu-0": layout_target([A100_40])})
    assert refusal.code == "bystander"
    assert "would change gpu-1, whose MIG config all-balanced may differ" in str(refusal)


def test_a_key_that_another_node_selects_in_vain_is_not_added_behind_its_back():
    target, configs = Target("time-slicing", replicas=4), {"plugin-configs": PLUGIN_CONFIGS}
    trial = Fleet([Host((H100,))], configs, "plugin-configs")
    trial.write({"gpu-0": target})
    [key] = trial.config_maps["plugin-configs"].keys() - PLUGIN_CONFIGS.keys()
    fleet = Fleet([Host((H100,), config=key)] * 2, configs, "plugin-configs")
    [refusal] = fleet.write({"gpu-0": target})
    assert "would change gpu-1" in refusal.message
    assert fleet.write({"gpu-0": target, "gpu-1": target}) == []


def test_a_config_that_means_the_same_everywhere_gets_no_filter():
    fleet = Fleet([Host((A100_40,)), Host((A100_80,), generates=False), Host((UNHEARD_OF, T4))])
    assert fleet.write({"gpu-0": layout_target([A100_40])}) == []
    assert fleet.resolved("gpu-2")[0] == [[None], []]


def test_a_product_label_does_not_vouch_for_a_nodes_other_cards():
    hosts = [Host((A100_40,)), Host((A100_80, H100), "all-3g.40gb", generates=False)]
    fleet = Fleet([*hosts, Host((H100, A30))])
    [refusal] = fleet.write({"gpu-0": layout_target([A100_40])})
    assert "would change gpu-1" in refusal.message
