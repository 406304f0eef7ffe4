# The kubelet's --root-dir. This is k0s's; MicroK8s has /var/snap/microk8s/common/var/lib/kubelet.
kubeletRoot: /var/lib/k0s/kubelet
