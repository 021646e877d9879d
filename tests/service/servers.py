"""Real server processes on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import httpx

from tests.service.api import Api

SERVE = [sys.executable, "-m", "rnnserve", "serve"]

_reserved = []


def free_port():
    """One that refuses connections until a server binds it, and that nobody else is given.

    Linux hands out no port that a socket is bound to, yet lets a server with SO_REUSEADDR share
    it. A port that was let go may be another test's before its server has started, or restarted.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform == "linux":
        _reserved.append(holder)
    else:
        holder.close()
    return port


def environment(**settings):
    """This process's, with no settings but the given ones."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith("RNNSERVE_")}
    return kept | {f"RNNSERVE_{name.upper()}": str(value) for name, value in settings.items()}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.02)


def new_http(url, trust=None):
    """Each thread needs its own: httpx may close a kept connection that another has just taken."""
    return httpx.Client(base_url=url, timeout=120, trust_env=False, verify=trust or True)


class Server:
    """`rnnserve serve ARGS` in a process group of its own. It restarts on the same port.

    `trust` is the SSL context that accepts its certificate, if it has one.
    """

    def __init__(self, data_dir, *args, env=(), trust=None, command=SERVE, **settings):
        self.port = free_port()
        self.url = f"{'https' if trust else 'http'}://127.0.0.1:{self.port}"
        self.log = data_dir.parent / f"server-{self.port}.log"
        self.api = Api(new_http(self.url, trust))
        self._command = list(map(str, [*command, *args]))
        self._env = environment(data_dir=data_dir, port=self.port, **settings) | dict(env)
        self.process = None

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, env=self._env, stdout=log, stderr=log, start_new_session=True
            )
        wait_until(self._is_ready, 120)
        return self

    def _is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(httpx.TransportError):
            return self.api.http.get("/readyz").is_success

    def call(self, request):
        """`request(api)` on a client of its own, as another thread must make it."""
        with new_http(self.url) as http:
            return request(Api(http))

    def stop(self):
        self.process.terminate()
        self.process.wait(30)

    def kill(self):
        """kill -9 the server with all its workers."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        wait_until(self.has_left_the_port)

    def has_left_the_port(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) != 0
