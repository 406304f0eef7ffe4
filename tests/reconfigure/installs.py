"""The objects that the GPU Operator's, HAMi's and Volcano's charts make."""

import json

N = "nvidia.com/"
POLICIES = "/apis/nvidia.com/v1/clusterpolicies"
POLICY_DEFINITION = {
    "metadata": {"name": "clusterpolicies.nvidia.com"},
    "spec": {
        "group": "nvidia.com",
        "scope": "Cluster",
        "names": {"plural": "clusterpolicies", "kind": "ClusterPolicy"},
        "versions": [
            {"name": "v1", "served": True, "storage": True}
            | {
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                }
            }
        ],
    },
}

BUILT_IN = """\
version: v1
mig-configs:
  all-disabled:
    - {devices: all, mig-enabled: false}
  all-enabled:
    - {devices: all, mig-enabled: true, mig-devices: {}}
  all-1g.6gb:
    - {devices: all, mig-enabled: true, mig-devices: {1g.6gb: 4}}
  all-3g.40gb:
    - {devices: all, mig-enabled: true, mig-devices: {3g.40gb: 2}}
  all-7g.80gb:
    - {devices: all, mig-enabled: true, mig-devices: {7g.80gb: 1}}
  all-balanced:
    - device-filter: "0x20B710DE"
      devices: all
      mig-enabled: true
      mig-devices: {1g.6gb: 2, 2g.12gb: 1}
    - device-filter: ["0x20B210DE", "0x20B510DE"]
      devices: all
      mig-enabled: true
      mig-devices: {1g.10gb: 2, 2g.20gb: 1, 3g.40gb: 1}
"""
OWN_MIG_CONFIGS = f"# Looked after by the platform team.\n{BUILT_IN}"


def plugin_config(strategy="none", method=None, replicas=0, *resources):
    config = {"version": "v1", "flags": {"migStrategy": strategy, "failOnInitError": False}}
    if method:
        names = resources or ["gpu"]
        shared = [{"name": N + each, "replicas": replicas} for each in names]
        config["sharing"] = {method: {"resources": shared}}
    return json.dumps(config)


OWN_PLUGIN_CONFIGS = {
    "whole": plugin_config(),
    "sliced": plugin_config("none", "timeSlicing", 2),
    "mps": plugin_config("none", "mps", 2),
    "mixed": plugin_config("mixed"),
    "mixed-sliced": plugin_config("mixed", "timeSlicing", 3, "mig-3g.40gb"),
}
HAMI_FILE = json.dumps({"nodeconfig": [{"name": "elsewhere", "devicesplitcount": 3}]})


def daemon_set(name, labels, selector, config_map="", env=None, image="image:v26.7.0", owner=None):
    container = {"name": "main", "image": image}
    container["env"] = [{"name": k, "value": v} for k, v in (env or {}).items() if v]
    volumes = [{"name": "host", "hostPath": {"path": "/run"}}]
    if config_map:
        volumes.append({"name": "config", "configMap": {"name": config_map}})
        container["volumeMounts"] = [{"name": "config", "mountPath": "/available-configs"}]
    spec = {"nodeSelector": selector, "containers": [container], "volumes": volumes}
    template = {"metadata": {"labels": labels}, "spec": spec}
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": name, "ownerReferences": [owner] if owner else []},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }


def operands(policy):
    """{daemon: DaemonSet}, as the operator derives them."""
    spec, metadata = policy["spec"], policy["metadata"]
    owner = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "controller": True}
    owner |= {"name": metadata["name"], "uid": metadata["uid"]}
    config = spec["devicePlugin"]["config"]
    env = {"MIG_STRATEGY": spec["mig"]["strategy"]}
    if config["name"]:
        env |= {"CONFIG_FILE_SRCDIR": "/available-configs", "DEFAULT_CONFIG": config["default"]}

    def operand(app, gate, config_map=config["name"], env=env, **selector):
        selector = {f"{N}gpu.deploy.{gate}": "true"} | selector
        return daemon_set(app, {"app": app}, selector, config_map, env, owner=owner)

    mps = {f"{N}mps.capable": "true"}
    mig_configs = spec["migManager"]["config"]["name"]
    return {
        "plugin": operand("nvidia-device-plugin-daemonset", "device-plugin"),
        "discovery": operand("gpu-feature-discovery", "gpu-feature-discovery"),
        "mps": operand("nvidia-device-plugin-mps-control-daemon", "device-plugin", **mps),
        "mig_manager": operand("nvidia-mig-manager", "mig-manager", mig_configs, {}),
    }


def vgpu_plugin(allocator, prefix, version):
    """Its DaemonSet, and the name of its ConfigMap."""
    name = f"{prefix}{allocator}-device-plugin"
    labels = {"app.kubernetes.io/component": "hami-device-plugin"}
    config_map = name if allocator == "hami" else f"{prefix}volcano-vgpu-node-config"
    labels = labels if allocator == "hami" else {"name": name}
    return daemon_set(name, labels, {allocator: "on"}, config_map, image=f"p:{version}"), config_map
