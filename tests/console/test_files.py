"""How the console's files are served."""

import re
from pathlib import Path

import pytest

from rnnserve.http import console
from rnnserve.http.app import create_app
from rnnserve.support.settings import Settings
from tests.service.api import ok, refused
from tests.service.in_process import serving

STATIC = Path(console.__file__).with_name("static")


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    settings = Settings(data_dir=tmp_path_factory.mktemp("data"), admin_key="secret")
    with serving(settings, create_app(settings)) as http:
        yield http


def test_every_file_is_served_without_a_key_and_under_the_policy(http):
    files = {f"/console/{path.relative_to(STATIC)}": path for path in STATIC.rglob("*.*")}
    for url, path in (files | {"/": STATIC / "index.html"}).items():
        reply = http.get(url)
        assert reply.content == path.read_bytes(), url
        policy = reply.headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert set(re.findall(r" ([^ ;]+)(?:;|$)", policy)) == {"'none'", "'self'", "'script'"}


@pytest.mark.parametrize("path", ["missing.js", "pages", "..%2Froutes.py", "%00"])
def test_nothing_else_is_served(http, path):
    refused(http.get(f"/console/{path}"), 404, "not_found")


def test_the_console_learns_that_it_needs_a_key_and_whose_it_has(http):
    assert ok(http.get("/console/setup"))["needs_key"]
    refused(http.get("/console/caller"), 401, "unauthorized")
    caller = ok(http.get("/console/caller", headers={"authorization": "Bearer secret"}))
    assert caller == {"name": "admin", "is_admin": True}
