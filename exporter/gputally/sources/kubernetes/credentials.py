"""Where the API server is, and how to sign in to it."""

import contextlib
import os
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gputally.files import InputError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class CredentialsError(InputError):
    pass


class Endpoint(NamedTuple):
    url: str
    tls: ssl.SSLContext
    headers: dict[str, str]
    server_name: str | None = None


def is_in_a_pod() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


def in_cluster(account: Path = SERVICE_ACCOUNT) -> Endpoint:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    if not host:
        raise CredentialsError("not in a cluster; pass --kubeconfig to attribute use to pods")
    try:
        token = (account / "token").read_text().strip()
        tls = ssl.create_default_context(cafile=account / "ca.crt")
    except OSError as error:
        raise CredentialsError(
            f"cannot read {account} ({error.strerror}); set automountServiceAccountToken: true"
        ) from error
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    url = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    return Endpoint(url, _lenient(tls), {"Authorization": f"Bearer {token}"})


def kubeconfigs(path: Path | None) -> str:
    """As kubectl finds them. There may be several, as in $PATH."""
    return str(path or os.environ.get("KUBECONFIG") or Path.home() / ".kube/config")


def has_kubeconfig(path: Path | None, context: str | None) -> bool:
    found = (Path(each).is_file() for each in kubeconfigs(path).split(os.pathsep))
    return bool(path or context) or any(found)


def uses_own_account(path: Path | None, context: str | None) -> bool:
    return is_in_a_pod() and not has_kubeconfig(path, context)


def of_the_user(path: Path | None, context: str | None) -> Endpoint:
    return in_cluster() if uses_own_account(path, context) else from_kubeconfig(path, context)


def client_settings(path: Path | None, context: str | None) -> Any:
    """The same as the `kubernetes` client's Configuration."""
    # Imported here, since the in-cluster agent has no use for its 40 MiB.
    from kubernetes import client, config

    settings = client.Configuration()
    with _blaming_the_kubeconfig(path):
        if uses_own_account(path, context):
            config.load_incluster_config(settings)
        else:
            config.load_kube_config(kubeconfigs(path), context, settings, persist_config=False)
    return settings


def from_kubeconfig(path: Path | None, context: str | None = None) -> Endpoint:
    settings = client_settings(path, context)
    with _blaming_the_kubeconfig(path):
        tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
        if not settings.verify_ssl:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if settings.cert_file:
            tls.load_cert_chain(settings.cert_file, settings.key_file)
        headers = {each["key"]: each["value"] for each in settings.auth_settings().values()}
    return Endpoint(settings.host.rstrip("/"), _lenient(tls), headers, settings.tls_server_name)


@contextlib.contextmanager
def _blaming_the_kubeconfig(path: Path | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library raises whatever a malformed file leads it to
        reason = str(error).split("\n")[0]
        raise CredentialsError(
            f"cannot use the kubeconfig {path or 'of this user'} ({reason}); "
            "check it with kubectl version"
        ) from error


def _lenient(tls: ssl.SSLContext) -> ssl.SSLContext:
    """Python 3.13 refuses the CAs of older clusters for lacking extensions that kubectl ignores."""
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return tls
