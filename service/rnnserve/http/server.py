"""The application on uvicorn."""

import gc
import logging
import math
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from rnnserve.http.app import create_app
from rnnserve.http.connections import HttpConnection, SocketConnection
from rnnserve.support import logs
from rnnserve.support.settings import ENV_PREFIX, MIB, Settings

log = logging.getLogger(__name__)

_TALLIES = "_RNNSERVE_TALLIES"  # the variable that names the workers' folder of metrics
_REUSED_BYTES = 30 * MIB  # glibc ignores a block of 32 MiB or more


class _Supervisor(Multiprocess):
    def terminate_all(self) -> None:
        for listener in self.sockets:  # or the port would take connections that nobody answers
            listener.close()
        super().terminate_all()


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    address = settings.host, settings.port
    listener = socket.create_server(address, family=family, dualstack_ipv6=settings.host == "::")
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
    return listener


def run(settings: Settings, listener: socket.socket) -> None:
    """Serve until a signal comes. Each worker reads the settings from the environment."""
    # Once it has stopped, uvicorn raises the signal again, which by default is no clean end.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _allow_open_files(2 * settings.max_connections + 4096)
    with ExitStack() as stack:
        if settings.workers > 1:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rnnserve-"))
            os.environ[_TALLIES] = folder
            if settings.keys_file:  # a worker that is replaced must have the keys of the others
                secrets = stack.enter_context(tempfile.TemporaryDirectory(prefix="rnnserve-"))
                os.environ[f"{ENV_PREFIX}KEYS_FILE"] = shutil.copy(settings.keys_file, secrets)
        config = _configuration(settings)
        log.info("listening on %s port %d", *listener.getsockname()[:2])
        with suppress(KeyboardInterrupt):
            if settings.workers > 1:
                _Supervisor(config, [listener]).run()
            else:
                uvicorn.Server(config).run([listener])


def _allow_open_files(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it tells
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else hard, hard))


def _configuration(settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        f"{__name__}:worker_app",
        factory=True,
        workers=settings.workers,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        http=cast(Any, partial(HttpConnection, settings)),
        ws=SocketConnection,
        lifespan="on",
        log_config=logs.configuration(settings.log_level),
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # longer than proxies keep theirs, so that they close first
        timeout_graceful_shutdown=math.ceil(settings.shutdown_timeout),
        timeout_worker_healthcheck=60,  # a worker that imports on busy CPUs is not hung
        ws_ping_interval=settings.client_timeout,
        ws_ping_timeout=settings.client_timeout,
        ws_max_size=settings.max_body_bytes,
        ws_per_message_deflate=False,  # floats do not compress
    )


def worker_app() -> ASGIApp:
    if supervisor := multiprocessing.parent_process():
        threading.Thread(target=_stop_after, args=[supervisor], daemon=True).start()
    tallies = os.environ.get(_TALLIES)
    app = create_app(Settings(), Path(tallies) if tallies else None)
    # glibc keeps freed memory up to twice the largest block that it has unmapped (mallopt(3)).
    # Until then each large request faults its pages in afresh, for up to a third of its time.
    bytes(_REUSED_BYTES)
    gc.freeze()  # or each full collection walks all that was imported, for tens of milliseconds
    gc.set_threshold(20_000)  # a batch's objects die with it, and need no collecting
    return app


def _stop_after(supervisor: BaseProcess) -> None:
    """Workers that outlived a killed supervisor would keep its successor from the port."""
    supervisor.join()
    os.kill(os.getpid(), signal.SIGTERM)
