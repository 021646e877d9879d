"""The other programs of a cluster, on loopback, with the configurations that deploy/ ships."""

import contextlib
import os
import select
import socket
import socketserver
import subprocess
import threading
from pathlib import Path

import httpx
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests import optional
from tests.service.servers import free_port, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
PASSWORD = "open-sesame"


def store_url(port):
    return f"redis://:{PASSWORD}@127.0.0.1:{port}"


class Program:
    """Runs for the length of a `with` block. It restarts on the same port."""

    def __init__(self, log, command, env=()):
        self.log, self._command, self._env = log, list(map(str, command)), os.environ | dict(env)

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, env=self._env, stdout=log, stderr=log, start_new_session=True
            )
        wait_until(self._is_ready)
        return self

    def _is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(redis.ConnectionError, httpx.TransportError):
            return self.answers()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()


class Redis(Program):
    def __init__(self, folder):
        self.port = free_port()
        self.url = store_url(self.port)
        self.client = redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 0))
        options = "--bind", "127.0.0.1", "--port", self.port, "--requirepass", PASSWORD
        command = optional.program("redis-server"), DEPLOY / "redis.conf", "--dir", folder, *options
        super().__init__(folder / "redis.log", command)

    def answers(self):
        return self.client.ping()


class Haproxy(Program):
    def __init__(self, folder, deploy=DEPLOY, **variables):
        listen = f"127.0.0.1:{free_port()}"
        self.url = f"http://{listen}"
        command = optional.program("haproxy"), "-db", "-f", deploy / "haproxy.cfg"
        super().__init__(folder / "haproxy.log", command, {"LISTEN": listen, **variables})

    def answers(self):
        return httpx.get(f"{self.url}/readyz", trust_env=False).is_success


@contextlib.contextmanager
def serving(server):
    """Run a `socketserver` server on a thread."""
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Wire(socketserver.ThreadingTCPServer):
    """Stands before the store, counts round trips, and breaks where it is told to."""

    daemon_threads = True
    request_queue_size = 128  # a whole pool connects at once, and a dropped attempt waits seconds

    def __init__(self, store):
        super().__init__(("127.0.0.1", 0), None)
        self.url = store_url(self.server_address[1])
        self.store = store  # where new connections lead
        self.round_trips = 0
        self._marker, self._delivers = None, False

    def break_once(self, marker, *, delivers):
        """At the next command that holds `marker`: lose its reply, or else the command itself."""
        self._marker, self._delivers = marker, delivers

    def finish_request(self, client, _):
        address = "127.0.0.1", self.store.port
        with socket.create_connection(address) as store, contextlib.suppress(ConnectionError):
            is_waiting = is_doomed = False
            while data := (source := select.select([client, store], [], [])[0][0]).recv(2**20):
                if source is client and self._marker and self._marker in data:
                    self._marker, is_doomed = None, True
                if is_doomed and (source is store or not self._delivers):
                    return
                self.round_trips += source is client and not is_waiting
                is_waiting = source is client
                (store if is_waiting else client).sendall(data)
