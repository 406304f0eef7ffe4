"""The page at `/`. It is one document, and draws itself from /api/v1/snapshot."""

import base64
import functools
import hashlib
from importlib import resources

from aiohttp import web


@functools.cache
def _document() -> tuple[str, str]:
    """The page, and a policy under which only its own script and style run."""
    assets = resources.files("gputally.agent") / "assets"
    html, style, script = (
        (assets / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    return html, policy


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


async def handle(_: web.Request) -> web.Response:
    html, policy = _document()
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
    return web.Response(text=html, content_type="text/html", headers=headers)
