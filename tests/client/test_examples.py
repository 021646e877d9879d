"""The programs in examples/ and the manuals' code, as a user would run them."""

import re
import subprocess
import sys

import pytest

from tests.engine.processes import ROOT


def example(name, *arguments, server):
    command = [sys.executable, ROOT / "examples" / name, *arguments, "--url", server.url]
    return subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_training_learns_more_than_the_letters_frequencies(server):
    text = example("train.py", "--updates", "100", server=server)
    before, after = map(float, re.findall(r"training: (\S+) bits", text))
    assert before > 6
    assert after < 3.5  # frequencies alone give about 4.6


def test_the_manuals_code_runs(server):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/client.md").read_text("utf-8"), re.S)
    code = "\n".join(blocks)
    assert "127.0.0.1:8000" in code
    exec(code.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}"), {})
