openshift:
  enabled: true

# SELinux keeps an ordinary container from the kubelet's socket and from other pods' processes.
securityContext:
  seLinuxOptions:
    type: spc_t
