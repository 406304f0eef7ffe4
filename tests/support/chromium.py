"""The system's Chromium, driven by Playwright."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from tests.support.programs import require

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextlib.contextmanager
def chromium():
    require("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=_OFFLINE
        )
        with contextlib.closing(browser):
            yield browser
