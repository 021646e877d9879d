"""The manual's curl examples run, and its links lead somewhere."""

import re
import subprocess

import pytest

from tests import optional
from tests.engine.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_curl_examples_run(start_server):
    if "--json" not in subprocess.check_output([optional.program("curl"), "-h", "all"], text=True):
        optional.missing("a curl with --json")
    url = start_server().url
    for page in "docs/http-api.md", "docs/streams.md":
        blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
        script = "".join(block for block in blocks if "curl " in block)
        assert "http://127.0.0.1:8000" in script
        strict = 'curl() { command curl --fail-with-body --silent --noproxy "*" "$@"; }\n'
        script = strict + script.replace("http://127.0.0.1:8000", url)
        done = subprocess.run(["sh", "-e", "-c", script], capture_output=True, text=True)
        assert done.returncode == 0, f"{page}: {done.stdout}"
        assert '"y":' in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
