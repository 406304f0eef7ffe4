apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gputally
resources:
  - namespace.yaml
  - gputally.yaml

# No image is published: build one, push it, and name it here.
images:
  - name: gputally
    newName: registry.example.com/gputally

# Where NVIDIA's runtime is not the default one, as under the GPU Operator, uncomment this.
#patches:
#  - target: {kind: DaemonSet}
#    patch: '[{op: add, path: /spec/template/spec/runtimeClassName, value: nvidia}]'
