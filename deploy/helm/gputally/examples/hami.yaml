hami:
  enabled: true
  cacheDirectory: /usr/local/vgpu/containers  # <global.gpuHookPath>/vgpu/containers

# HAMi's webhook can hide the cards from a pod that requests none.
podLabels:
  hami.io/webhook: ignore
