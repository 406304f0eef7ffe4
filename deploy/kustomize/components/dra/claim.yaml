apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gputally-admin
  namespace: gputally
spec:
  spec:
    devices:
      requests:
        - name: gpus-0
          exactly: {deviceClassName: gpu.nvidia.com, allocationMode: All, adminAccess: true}
