# GKE Standard. Its runtime injects neither the library nor the devices into a pod that requests
# no GPU. Autopilot forbids such a pod.
driverDirectories: [/home/kubernetes/bin/nvidia]
securityContext:
  privileged: true
