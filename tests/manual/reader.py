"""Follows a guide as its reader does, in a folder that has only what a clone has."""

import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

from tests import optional
from tests.engine.processes import ROOT
from tests.service.servers import Server, environment, free_port, wait_until

# A block of code, and the file's name if the sentence before it says to save it.
BLOCK = re.compile(r"(?: as `([\w.]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


class Reader(contextlib.ExitStack):
    """Runs each block in order. Free ports stand in for 8000 and 8080, and nothing is fetched."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.server = None
        self.site_port = free_port()
        self.variables = {}  # of the guide's Python program
        self.printed = {}  # by the command
        self.exported = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        shutil.copytree(ROOT / "examples", folder / "examples")
        shutil.copy(ROOT / "LICENSE", folder)
        self.enter_context(contextlib.chdir(folder))

    def follow(self, guide, download=None):
        """`download` is a copy of the file that the guide fetches."""
        text = (ROOT / "docs/guides" / guide).read_text("utf-8")
        for file, language, code in BLOCK.findall(text):
            if file:
                Path(file).write_text(self._with_our_ports(code))
            elif language == "python":
                exec(self._with_our_ports(code), self.variables)
            else:
                assert language == "sh"
                for line in code.splitlines():
                    self._type(self._with_our_ports(line), download)
        if client := self.variables.get("client"):
            self.callback(client.close)

    def _with_our_ports(self, code):
        ports = {"8080": self.site_port, "8000": self.server.port if self.server else 8000}
        return re.sub(r"(?<=[:=])(8000|8080)\b", lambda port: str(ports[port[0]]), code)

    def _type(self, line, download):
        match shlex.split(line, comments=True):
            case ["pip", "install", *_, requirement]:
                _check_installed(requirement)
            case ["curl", "-LO", url]:
                shutil.copy(download, url.rpartition("/")[2])
            case ["export", assignment, *_]:
                name = assignment.partition("=")[0]
                self.exported[name] = self.run(f'{line}\nprintf %s "${name}"')
            case ["rnnserve", "serve", *_]:
                self._serve(line.removesuffix("&"))
            case [*command, "&"]:
                self._start_site(command)
            case _:
                self.printed[line] = self.run(line)

    def _environment(self):
        return environment(url=self.server.url if self.server else "") | self.exported

    def run(self, line):
        command = ["sh", "-c", line]
        env = self._environment() | {"no_proxy": "*"}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, f"{line}: {done.stdout}{done.stderr}"
        return done.stdout

    def _serve(self, line):
        if self.server:  # the guide starts it again
            self.server.kill()
        else:
            self.server = Server(self.folder / "data", command=line.split(), env=self.exported)
            self.callback(self.server.api.http.close)
            self.callback(self.server.kill)
        self.server.start()

    def _start_site(self, command):
        process = self.enter_context(subprocess.Popen(command, env=self._environment()))
        self.callback(process.kill)
        wait_until(lambda: _is_listening(self.site_port))


def _check_installed(requirement):
    package, extra = re.fullmatch(r"(.+)\[(\w+)\]", requirement).groups()
    for name in EXTRAS[extra] if package == "." else [package]:
        optional.module(re.match(r"\w+", name)[0])


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
