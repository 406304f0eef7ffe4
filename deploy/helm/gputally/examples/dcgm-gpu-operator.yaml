# MIG activity on A100 and A30, from the GPU Operator's dcgm-exporter.
dcgmService:
  namespace: gpu-operator
  selector:
    app: nvidia-dcgm-exporter  # nvidia-dcgm-exporter-dra where the operator runs the DRA driver
