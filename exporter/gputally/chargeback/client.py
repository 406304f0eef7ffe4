"""HTTP with credentials and retries, and errors of one line."""

import asyncio
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import aiohttp
import msgspec
from yarl import URL

from gputally import __version__
from gputally.files import InputError
from gputally.model.text import as_text
from gputally.sources.replies import read_up_to

MAX_REPLY_BYTES = 128 * 2**20
RETRY_PAUSES = (0.5, 2.0, 6.0)
_PARALLEL_REQUESTS = 4
_BUSY = (429, 500, 502, 503, 504)
_AUTHORISE = "check --bearer-token-file, --basic-auth and the tenant's --header"
_FIXES = {
    401: _AUTHORISE,
    403: _AUTHORISE,
    404: "check the URL's path, which is /prometheus on Mimir",
}


class TooMuchError(InputError):
    """A smaller request may succeed."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    headers: Sequence[tuple[str, str]] = ()
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    timeout: float = 150

    @property
    def name(self) -> str:
        """Without any password."""
        return str(URL(self.url).with_user(None).with_query(None)).rstrip("/")


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        self.name = endpoint.name
        self._url = URL(endpoint.url)
        self._slots = asyncio.Semaphore(_PARALLEL_REQUESTS)
        given = sum(name.lower() == "authorization" for name, _ in endpoint.headers)
        if given + bool(self._url.user or self._url.password) > 1:
            raise InputError(
                "credentials are given twice; keep one of the URL's, the token, --basic-auth "
                "and --header"
            )
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=_tls(endpoint)),
            headers=[("User-Agent", f"gputally/{__version__}"), *endpoint.headers],
            timeout=aiohttp.ClientTimeout(total=endpoint.timeout, connect=10),
            trust_env=True,
        )
        self._answered = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str, query: Sequence[tuple[str, str]] = ()) -> bytes:
        base = self._url.path.rstrip("/").removesuffix(path)
        url = self._url.with_path(base + path).with_query([*self._url.query.items(), *query])
        async with self._slots:
            for pause in RETRY_PAUSES:
                try:
                    return await self._attempt(url)
                except _PassingError:
                    await asyncio.sleep(pause)
            return await self._attempt(url)

    async def _attempt(self, url: URL) -> bytes:
        try:
            # A redirect would take the tenant's header, which may be a secret, elsewhere.
            async with self._session.get(url, allow_redirects=False) as response:
                self._answered = True
                body = await read_up_to(response, MAX_REPLY_BYTES)
        except aiohttp.ClientSSLError as error:
            reason = getattr(error.os_error, "verify_message", "") or "the handshake failed"
            raise InputError(
                f"{self.name}: TLS: {reason.rstrip('.')}; check https:// and --ca-file"
            ) from error
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            kind = _PassingError if self._answered else InputError
            raise kind(f"cannot reach {self.name}; check the address and that it runs") from error
        except TimeoutError as error:
            raise TooMuchError(f"{self.name} did not answer in time; raise --timeout") from error
        except aiohttp.ClientError as error:
            raise _PassingError(
                f"{self.name} broke off its reply; check http:// or https://, and --cert-file"
            ) from error
        if body is None:
            raise TooMuchError(f"{self.name} sent over 128 MiB at once; shorten the period")
        if response.status != 200:
            raise self._refusal(response, body)
        return body

    def _refusal(self, response: aiohttp.ClientResponse, body: bytes) -> InputError:
        status = response.status
        try:
            detail = msgspec.json.decode(body, type=_Failure).error
        except (ValueError, RecursionError):
            detail = response.reason or ""
        problem = f"{self.name} answered {status}: {as_text(detail, 300)}"
        if 300 <= status < 400:
            target = as_text(response.headers.get("Location", "").partition("?")[0])
            return InputError(f"{problem}; it redirects to {target}, so use that address or log in")
        if status == 422 or "timed out" in detail:
            return TooMuchError(f"{problem}; shorten the period, or raise the server's limit")
        if status in _BUSY:
            return _PassingError(f"{problem}; try again later")
        return InputError(f"{problem}; {_FIXES.get(status, 'check the URL and --selector')}")


class _PassingError(InputError):
    """The same request may succeed in a moment."""


class _Failure(msgspec.Struct):
    error: str


def _tls(endpoint: Endpoint) -> ssl.SSLContext | bool:
    if not (endpoint.ca_file or endpoint.cert_file):
        return True
    try:
        context = ssl.create_default_context(cafile=endpoint.ca_file)
    except OSError as error:
        raise InputError(f"--ca-file {endpoint.ca_file}: holds no PEM certificate") from error
    try:
        if endpoint.cert_file:
            context.load_cert_chain(endpoint.cert_file, endpoint.key_file, password="")
    except OSError as error:
        raise InputError(
            "--cert-file and --key-file must be a PEM certificate and its unencrypted key"
        ) from error
    return context
