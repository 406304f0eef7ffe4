apiVersion: v1
kind: Namespace
metadata:
  name: gputally
  labels:
    # The other levels forbid hostPID and hostPath.
    pod-security.kubernetes.io/enforce: privileged
