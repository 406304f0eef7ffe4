# Apply these in order. Nodes and ClusterPolicy are partial, so use
#   kubectl apply --server-side --force-conflicts
# Nothing here drains a node, restarts a plugin or waits for a config to
# reach its pods.
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: gpu-operator
  name: plugin-configs
data:
  gputally-time-slicing-4-9e12cdfa: |
    version: v1
    sharing:
      timeSlicing:
        renameByDefault: false
        resources:
        - name: nvidia.com/gpu
          replicas: 4
  mixed: '{"version": "v1", "flags": {"migStrategy": "mixed", "failOnInitError": false}}'
  mixed-sliced: '{"version": "v1", "flags": {"migStrategy": "mixed", "failOnInitError": false}, "sharing": {"timeSlicing": {"resources": [{"name": "nvidia.com/mig-3g.40gb", "replicas": 3}]}}}'
  mps: '{"version": "v1", "flags": {"migStrategy": "none", "failOnInitError": false}, "sharing": {"mps": {"resources": [{"name": "nvidia.com/gpu", "replicas": 2}]}}}'
  sliced: '{"version": "v1", "flags": {"migStrategy": "none", "failOnInitError": false}, "sharing": {"timeSlicing": {"resources": [{"name": "nvidia.com/gpu", "replicas": 2}]}}}'
  whole: '{"version": "v1", "flags": {"migStrategy": "none", "failOnInitError": false}}'
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-1
  labels:
    nvidia.com/device-plugin.config: gputally-time-slicing-4-9e12cdfa
