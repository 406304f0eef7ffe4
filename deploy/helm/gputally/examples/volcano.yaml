# Volcano sets no label on GPU nodes. If nothing else does, label them nvidia.com/gpu.present=true.
volcano:
  enabled: true
  cacheDirectory: /usr/local/vgpu/vgpu/containers  # /tmp/vgpu/containers up to plugin 1.11
