# A cluster with only NVIDIA's DRA driver, where no runtime gives the agent the cards. First:
#   kubectl label namespace gputally resource.kubernetes.io/admin-access=true
# Kubernetes 1.33 calls that label resource.k8s.io/admin-access, and before 1.34 the feature gate
# DRAAdminAccess must be on.
dra:
  adminAccess: true
