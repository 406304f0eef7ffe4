"""The old name, until `sharing suggest` uses the new one."""

from gputally.clients.prometheus import Prometheus

Client = Prometheus
