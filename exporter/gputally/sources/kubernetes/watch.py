"""Keeping a copy of a collection by list and watch."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import msgspec

from gputally.clients.kubernetes import Api, ApiError, refusal
from gputally.sources.health import Health
from gputally.sources.kubernetes.objects import Object

# The server is asked to end each watch in time. One that outlasts this has gone silent.
WATCH_SECONDS = (45, 55)
SILENCE_SECONDS = 5
MAX_BACKOFF_SECONDS = 10

T = TypeVar("T", bound=Object)


class _List(msgspec.Struct):
    metadata: dict[str, object]
    items: list[msgspec.Raw] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 500


class Store(Protocol[T]):
    def replace_all(self, listed: list[T]) -> None: ...

    def update(self, item: T, deleted: bool, /) -> None: ...


class Watch(Generic[T]):
    def __init__(
        self, paths: Sequence[str], shape: type[T], selector: str, store: Store[T]
    ) -> None:
        self._paths = paths  # the same collection in each API version, newest first
        self._path = paths[0]
        self._decode = msgspec.json.Decoder(shape).decode
        self._query = {"fieldSelector": selector} if selector else {}
        self._store = store
        self._version = ""
        self.tried = False
        self.listed = False

    async def run(self, api: Api, health: Health, changed: Callable[[], None]) -> None:
        failures = 0

        def report(problem: str = "") -> None:
            if problem:
                health.fail(problem, self._paths[0])
            else:
                health.ok(self._paths[0])
            self.tried = True
            changed()

        while True:
            began, wait, failed = time.monotonic(), 0.0, False
            try:
                if not self._version:
                    await self._list(api)
                await self._watch(api, opened=report)
            except ApiError as error:
                self._version, wait = "", error.retry_after
                if failed := error.status != 410:  # expiry is routine; the next listing mends it
                    report(str(error))
            except msgspec.DecodeError:
                self._version, failed = "", True
                report("the answer is not Kubernetes's; check the server's address")
            # A watch that ends at once is backed off too, or it would spin.
            failures = failures + 1 if failed or time.monotonic() - began < 1 else 0
            if failures:
                backoff = 0.1 * 2 ** min(failures, 10) * random.uniform(1, 1.5)
                await asyncio.sleep(min(max(wait, backoff), MAX_BACKOFF_SECONDS))

    async def _list(self, api: Api) -> None:
        for path in self._paths:
            self._path = path
            try:
                # Version 0 is served from the API server's cache; the watch then catches up.
                body = await api.get(self._path, {**self._query, "resourceVersion": "0"})
                break
            except ApiError as error:
                if error.status != 404 or self._path == self._paths[-1]:
                    raise
        listing = msgspec.json.decode(body, type=_List)
        self._store.replace_all([item for raw in listing.items or () if (item := self._item(raw))])
        self._version = str(listing.metadata.get("resourceVersion") or "0")
        self.listed = True

    async def _watch(self, api: Api, opened: Callable[[], None]) -> None:
        seconds = random.randint(*WATCH_SECONDS)
        query = {
            **self._query,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(seconds),
        }
        async for line in api.lines(self._path, query, seconds + SILENCE_SECONDS, opened):
            event = msgspec.json.decode(line, type=_Event)
            if event.type == "ERROR":
                raise refusal(msgspec.json.decode(event.object, type=_Status).code, self._path)
            if item := self._item(event.object):
                self._version = item.metadata.resource_version
                if event.type != "BOOKMARK":
                    self._store.update(item, event.type == "DELETED")

    def _item(self, raw: msgspec.Raw) -> T | None:
        with contextlib.suppress(msgspec.ValidationError):  # one odd object must not hide the rest
            return self._decode(raw)
        return None
