"""The system's Chromium, driven by Playwright."""

import contextlib

from tests import optional


@contextlib.contextmanager
def chromium(microphone=None):
    """A headless browser. Its microphone plays the WAV file `microphone`, over and over."""
    playwright = optional.module("playwright.sync_api")
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"]
    if microphone:
        flags += [
            "--use-fake-device-for-media-stream",
            f"--use-file-for-fake-audio-capture={microphone}",
        ]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=optional.program("chromium"), args=flags)
        with contextlib.closing(browser):
            yield browser
