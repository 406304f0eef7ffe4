"""The API server, through the `kubernetes` client's connection and the user's credentials.

Its typed API is left out: it takes seconds to decode a large list, and drops unknown fields.
"""

import contextlib
import time
from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec
import urllib3
from kubernetes import client

from gputally import __version__
from gputally.model.text import as_text
from gputally.reconfigure import ControlError

T = TypeVar("T")

_REQUEST_SECONDS = 20
_PAGE = "500"
_PASSING = (429, 500, 502, 503, 504)
_RETRY_PAUSES = (0.5, 1, 2, 4)
_FIXES = {
    401: "sign in to the cluster again",
    403: "ask for the ClusterRole gputally-sharing",
}


class ApiError(ControlError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, settings: Any) -> None:
        self._settings = settings
        self._pool = client.ApiClient(settings).rest_client.pool_manager
        self._has_answered = False  # until then, a fault is more likely a wrong address

    @property
    def url(self) -> str:
        return str(self._settings.host).rstrip("/")

    def get(self, path: str, shape: type[T]) -> T | None:
        try:
            return self.decode(self.send("GET", path), shape)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def items(self, path: str, shape: type[T], **query: str) -> list[T]:
        """None at all of a kind that the cluster does not know."""
        found: list[T] = []
        query["limit"] = _PAGE
        while page := self.get(f"{path}?{urlencode(query)}", _Page):
            found += (self.decode(each, shape) for each in page.items or ())
            if not page.metadata.get("continue"):
                break
            query["continue"] = page.metadata["continue"]
        return found

    def decode(self, body: bytes | msgspec.Raw, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=shape)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ApiError(
                f"{self.url} does not answer as an API server does; check it with kubectl version"
            ) from error

    def delete(self, path: str, uid: str) -> None:
        """That very object, and not a later one of its name."""
        try:
            self.send("DELETE", path, {"preconditions": {"uid": uid}})
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    def send(self, method: str, path: str, body: object = None, *, once: bool = False) -> bytes:
        """PATCH is a JSON merge patch."""
        for pause in _RETRY_PAUSES if self._has_answered and not once else ():
            try:
                return self._send(method, path, body)
            except ApiError as error:
                if error.status and error.status not in _PASSING:
                    raise
            time.sleep(pause)
        return self._send(method, path, body)

    def _send(self, method: str, path: str, body: object) -> bytes:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {each["key"]: each["value"] for each in self._settings.auth_settings().values()}
        headers |= {"Content-Type": kind, "User-Agent": f"gputally/{__version__}"}
        try:
            response = self._pool.request(
                method,
                self.url + path,
                body=None if body is None else msgspec.json.encode(body),
                headers=headers,
                timeout=_REQUEST_SECONDS,
                retries=False,
            )
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(
                f"no answer from the API server at {self.url} ({type(error).__name__}); "
                "check it with kubectl version"
            ) from error
        self._has_answered = True
        if response.status >= 300:
            fix = f"; {_FIXES[response.status]}" if response.status in _FIXES else ""
            said = _message(response.data) or f"the API server answers {response.status}"
            raise ApiError(said + fix, response.status)
        return bytes(response.data)


class _Page(msgspec.Struct):
    items: list[msgspec.Raw] | None = None
    metadata: Mapping[str, Any] = {}


def _message(body: bytes) -> str:
    with contextlib.suppress(msgspec.DecodeError):
        return as_text(str(msgspec.json.decode(body, type=dict).get("message", "")), 600)
    return ""
