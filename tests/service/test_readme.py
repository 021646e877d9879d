"""The README's commands and programs do what it says, on the published GTCRN."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import soundfile

from tests.engine.processes import ROOT

README = (ROOT / "README.md").read_text("utf-8")

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_a_clone(shared, tmp_path, monkeypatch):
    shutil.copy(shared / "models/gtcrn/gtcrn.onnx", tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


def test_the_commands_run():
    commands = re.findall(r"(?m)^rnnserve \w+ gtcrn.*", README)
    assert len(commands) == 2
    for command in commands:
        arguments = shlex.split(command, comments=True)
        subprocess.run([sys.executable, "-m", *arguments], check=True, capture_output=True)
    assert soundfile.info("clean.wav").frames == soundfile.info("examples/speech.wav").frames


def test_the_programs_run_against_the_server_that_it_starts(start_server, tmp_path):
    file, *flags = re.search(r'make serve ARGS="(.*)"', README)[1].split()
    server = start_server(tmp_path / file, *flags)
    program = "\n".join(re.findall(r"```python\n(.*?)```", README, re.DOTALL))
    variables = {}
    exec(program.replace("http://127.0.0.1:8000", server.url), variables)
    assert variables["clean"].shape == (256,)
