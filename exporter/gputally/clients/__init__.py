"""The one way to reach each server: Kubernetes, Prometheus and the agents."""
