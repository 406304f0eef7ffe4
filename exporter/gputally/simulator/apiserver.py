"""Enough of an API server for the demo: get, list and watch, with faults on request."""

import asyncio
import contextlib
import json
from collections import Counter, defaultdict, deque
from typing import Any

from aiohttp import web

from gputally.simulator.web import LoopbackServer

_HISTORY = 2000


class SimApiServer(LoopbackServer):
    def __init__(self) -> None:
        self.token = "simulated"
        self.refusals: dict[str, int] = {}  # a status, by resource name or "*"
        self.silent = False  # watches stay open, and say nothing
        self.delay = 0.0
        self.requests: Counter[str] = Counter()
        self._objects: dict[str, dict[tuple[str, str], Any]] = defaultdict(dict)
        self._events: deque[tuple[int, str, bytes]] = deque(maxlen=_HISTORY)
        self._version = 1
        self._changed = asyncio.Event()
        super().__init__(self._serve)

    def put(self, resource: str, item: dict[str, Any]) -> None:
        self.loop.call_soon_threadsafe(self._record, resource, json.dumps(item), False)

    def delete(self, resource: str, item: dict[str, Any]) -> None:
        self.loop.call_soon_threadsafe(self._record, resource, json.dumps(item), True)

    def _record(self, resource: str, text: str, deleted: bool) -> None:
        item = json.loads(text)
        self._version += 1
        item["metadata"]["resourceVersion"] = str(self._version)
        key = item["metadata"].get("namespace", ""), item["metadata"]["name"]
        existed = self._objects[resource].pop(key, None)
        if not deleted:
            self._objects[resource][key] = item
        kind = "DELETED" if deleted else "MODIFIED" if existed else "ADDED"
        line = json.dumps({"type": kind, "object": item}).encode() + b"\n"
        self._events.append((self._version, resource, line))
        self._changed.set()
        self._changed = asyncio.Event()

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        parts = request.path.strip("/").split("/")
        single = "namespaces" in parts[:-1]
        resource = parts[-2] if single else parts[-1]
        self.requests[resource] += 1
        await asyncio.sleep(self.delay)
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return web.Response(status=401)
        if status := self.refusals.get(resource) or self.refusals.get("*"):
            return web.Response(status=status)
        if single:
            item = self._objects[resource].get((parts[-3], parts[-1]))
            return web.json_response(item, status=200 if item else 404)
        if "watch" in request.query:
            return await self._watch(request, resource)
        wanted = request.query.get("fieldSelector", "").partition("metadata.name=")[2]
        items = [
            stored for key, stored in self._objects[resource].items() if wanted in ("", key[1])
        ]
        metadata = {"resourceVersion": str(self._version)}
        return web.json_response({"metadata": metadata, "items": items})

    async def _watch(self, request: web.BaseRequest, resource: str) -> web.StreamResponse:
        response = web.StreamResponse()
        await response.prepare(request)
        sent = int(request.query["resourceVersion"])
        with contextlib.suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(int(request.query["timeoutSeconds"])):
                while not self.silent:
                    if self._events and sent + 1 < self._events[0][0]:
                        await response.write(b'{"type":"ERROR","object":{"code":410}}\n')
                        break
                    changed, latest = self._changed, self._version
                    lines = [
                        line for at, kind, line in self._events if at > sent and kind == resource
                    ]
                    sent = latest
                    if lines:
                        await response.write(b"".join(lines))
                    await changed.wait()
        if self.silent:
            await asyncio.Future()
        return response
