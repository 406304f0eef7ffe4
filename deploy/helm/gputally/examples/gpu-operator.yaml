# The GPU Operator, v26.7 or later. An older one lacks the label below, and no agent would start:
# there, set only runtimeClassName.
runtimeClassName: nvidia

# The operator removes pods with this selector before a MIG change or a driver upgrade, and waits.
nodeSelector:
  nvidia.com/gpu.deploy.client: "true"

# For its NRI plugin, which honours this only in the operator's own namespace and in those of
# NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES. If the cluster has no runtime class, set runtimeClassName: "".
podAnnotations:
  nvidia.cdi.k8s.io/container.agent: management.nvidia.com/gpu=all
