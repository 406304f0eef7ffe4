"""Read-only requests to the API server."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping

import aiohttp

from gputally import __version__
from gputally.sources.kubernetes.credentials import CredentialsError, Endpoint

REQUEST_SECONDS = 20
_CREDENTIALS_SECONDS = 60  # tokens rotate


class ApiError(Exception):
    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


def refusal(status: int, path: str, retry_after: float = 0) -> ApiError:
    resource = path.rpartition("/")[2] if "/namespaces/" not in path else path.split("/")[-2]
    advice = {
        401: "the API server rejects the credentials; check the service account's token",
        403: f"may not read {resource}; grant get, list and watch on them",
        429: "the API server is rate-limiting; check its priority and fairness settings",
    }.get(status, f"the API server answers {status} for {resource}; check its health")
    return ApiError(advice, status, retry_after)


class Api:
    def __init__(self, session: aiohttp.ClientSession, credentials: Callable[[], Endpoint]) -> None:
        self._session = session
        self._credentials = credentials
        self._endpoint: Endpoint | None = None
        self._expires = 0.0
        self._loading = asyncio.Lock()

    async def get(self, path: str, query: Mapping[str, str] | None = None) -> bytes:
        async with self._request(path, query or {}, REQUEST_SECONDS) as response:
            return await response.read()

    async def lines(
        self, path: str, query: Mapping[str, str], seconds: float, opened: Callable[[], None]
    ) -> AsyncIterator[bytes]:
        """Split here, since a large object overflows aiohttp's line reader."""
        async with self._request(path, query, seconds) as response:
            opened()
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in filter(None, lines):
                    yield line

    @contextlib.asynccontextmanager
    async def _request(
        self, path: str, query: Mapping[str, str], seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        endpoint = await self._current_endpoint()
        try:
            async with self._session.get(
                endpoint.url + path,
                params=query,
                headers={**endpoint.headers, "User-Agent": f"gputally/{__version__}"},
                ssl=endpoint.tls,
                server_hostname=endpoint.server_name,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=5),
            ) as response:
                if response.status == 401:
                    self._expires = 0
                if response.status != 200:
                    wait = response.headers.get("Retry-After", "")
                    raise refusal(response.status, path, int(wait) if wait.isdecimal() else 0)
                yield response
        except aiohttp.ClientSSLError as error:
            self._expires = 0
            raise ApiError(f"no TLS with {endpoint.url}; check the cluster's CA") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(
                f"no answer from {endpoint.url}; check the API server and any NetworkPolicy"
            ) from error

    async def _current_endpoint(self) -> Endpoint:
        async with self._loading:
            if self._endpoint is None or time.monotonic() >= self._expires:
                try:
                    self._endpoint = await asyncio.to_thread(self._credentials)
                except CredentialsError as error:
                    raise ApiError(str(error)) from error
                self._expires = time.monotonic() + _CREDENTIALS_SECONDS
            return self._endpoint
