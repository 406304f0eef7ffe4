"""The `kubernetes` client's settings, until `sharing` is on gputally.clients."""

from pathlib import Path
from typing import Any

from gputally.clients.credentials import Kubeconfig, _loading


def client_settings(path: Path | None, context: str | None) -> Any:
    from kubernetes import client, config

    settings = client.Configuration()
    if Kubeconfig(path, context)._is_own_account():
        config.load_incluster_config(settings)
        return settings
    with _loading(path, context) as loader:
        loader.load_and_set(settings)
    return settings
