"""The page at `/`."""

from aiohttp import web

_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>gputally</title>
<h1>gputally</h1><p>Per-pod GPU usage: <a href="metrics">metrics</a>,
<a href="api/v1/snapshot">snapshot</a>.</p></html>"""


async def handle(_: web.Request) -> web.Response:
    return web.Response(text=_PAGE, content_type="text/html")
