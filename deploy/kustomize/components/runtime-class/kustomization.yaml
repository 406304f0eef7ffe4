# For nodes where NVIDIA's runtime is not the default one, as under the GPU Operator or on k3s.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: gputally}
    patch: |
      - op: add
        path: /spec/template/spec/runtimeClassName
        value: nvidia
