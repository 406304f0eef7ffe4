# MIG activity on A100 and A30, from dcgm-exporter's own chart.
dcgmService:
  namespace: monitoring  # the one that it is installed in
  selector:
    app.kubernetes.io/name: dcgm-exporter
