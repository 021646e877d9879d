"""A browser's tab with the console in it, and a record of all that it does."""

import re

from tests import optional

PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
HOSTILE = "<img src=x onerror=alert(1)></code><script>alert(2)</script>"


def expect(locator):
    """Playwright's, imported late so that the tests can be collected without it."""
    playwright = optional.module("playwright.sync_api")
    playwright.expect.set_options(timeout=30_000)
    return playwright.expect(locator)


class Tab:
    def __init__(self, context, server_url):
        self.page = context.new_page()
        self.urls = []  # of its requests and sockets
        self.expected_failures = []  # statuses, or Chromium's names for network errors
        self._server_url = server_url
        self._faults = []
        context.on("request", lambda request: self.urls.append(request.url))
        self.page.on("websocket", lambda socket: self.urls.append(socket.url))
        self.page.on("pageerror", lambda error: self._faults.append(str(error)))
        self.page.on("dialog", lambda dialog: self._faults.append(f"alert: {dialog.message}"))
        self.page.on("console", self._on_message)

    def _on_message(self, message):
        if message.type == "error":
            self._faults.append(message.text)

    def go(self, address):
        self.page.goto(f"{self._server_url}/#/{address}")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def row(self, text):
        return self.page.get_by_role("row").filter(has_text=text)

    @property
    def alert(self):
        return self.page.get_by_role("alert")

    def expect_heading(self, name):
        expect(self.page.get_by_role("heading", name=name, exact=True)).to_be_visible()

    def assert_fits_the_screen(self):
        width = self.page.evaluate("document.documentElement.scrollWidth")
        assert width <= self.page.viewport_size["width"]

    def assert_good_conduct(self):
        """It stayed with its server, and logged no errors but the failed requests of its test."""
        ours = re.compile(rf"(blob:)?(http|ws){re.escape(self._server_url.removeprefix('http'))}/")
        assert self.urls
        assert [url for url in self.urls if not ours.match(url)] == []
        assert [fault for fault in self._faults if not self._is_expected(fault)] == []

    def _is_expected(self, fault):
        is_request = fault.startswith("Failed to load resource")
        return is_request and any(str(failure) in fault for failure in self.expected_failures)
