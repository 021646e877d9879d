"""The application on uvicorn."""

import gc
import logging
import math
import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from rnnserve.http.app import create_app
from rnnserve.http.connections.http_protocol import new_connection
from rnnserve.http.connections.pool import ConnectionPool
from rnnserve.support import logs
from rnnserve.support.settings import MIB, Settings

log = logging.getLogger(__name__)

_SPARE_CONNECTIONS = 1024  # beyond `max_connections`, for probes and for those yet to show a key
_OPEN_MAX = 10_240  # the limit on open files that macOS always accepts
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
    """Serve until a signal comes."""
    # Once it has stopped, uvicorn raises the signal again, which by default is no clean end.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _stop_at_hangup()
    os.environ["PYTHONSAFEPATH"] = "1"  # child processes must not import from the working directory
    log.info("listening on %s port %d", *listener.getsockname()[:2])
    log_config = logs.configuration(settings.log_level)
    pool = connection_pool(settings.max_connections)
    with suppress(KeyboardInterrupt):
        if settings.workers == 1:
            make_app = partial(_worker_app, settings, None, pool)
            config = configuration(settings, make_app, pool, log_config)
            uvicorn.Server(config).run([listener])
            return
        with tempfile.TemporaryDirectory(prefix="rnnserve-") as folder:
            # Workers get the settings, and with them the keys, through a pipe.
            make_app = partial(_worker_app, settings, Path(folder), pool)
            config = configuration(settings, make_app, pool, log_config)
            on_hangup = signal.getsignal(signal.SIGHUP)
            supervisor = _Supervisor(config, [listener])
            signal.signal(signal.SIGHUP, on_hangup)  # the supervisor would restart its workers
            supervisor.run()


def _stop_at_hangup() -> None:
    """A terminal that closes stops the server as SIGTERM does, except under nohup."""
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


def _allow_open_files(wanted: int) -> int:
    """Raises the limit towards `wanted`, and returns how many files may be open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    # macOS reports no hard limit, but rejects one that is unlimited or past its own.
    for limit in wanted, min(wanted, _OPEN_MAX):
        if limit > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                return limit
    return soft


def connection_pool(max_connections: int) -> ConnectionPool:
    """One that fits the limit on open files, past which no newcomer could be heard."""
    files = _allow_open_files(2 * max_connections + 8 * _SPARE_CONNECTIONS)
    spare = min(_SPARE_CONNECTIONS, files // 8)
    limit = min(max_connections, files - 2 * spare)  # as many again for the store and for cells
    if limit < max_connections:
        log.warning("only %d files may be open, so a worker takes %d connections", files, limit)
    return ConnectionPool(limit, spare)


def configuration(
    settings: Settings,
    make_app: Callable[[], ASGIApp],
    pool: ConnectionPool | None = None,
    log_config: dict[str, Any] | None = None,
) -> uvicorn.Config:
    """Each worker gets a copy of it, and so a pool of its own."""
    if pool is None:
        pool = connection_pool(settings.max_connections)
    return uvicorn.Config(
        make_app,
        factory=True,
        workers=settings.workers,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        http=cast(Any, partial(new_connection, settings, pool)),
        lifespan="on",
        log_config=log_config,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # longer than proxies keep theirs, so that they close first
        timeout_graceful_shutdown=math.ceil(settings.shutdown_timeout),
        timeout_worker_healthcheck=60,  # a worker that imports on busy CPUs is not hung
        ws_ping_interval=settings.client_timeout,
        ws_ping_timeout=None,  # `WebSocketProtocol` has its own
        ws_max_size=settings.max_body_bytes,
        ws_per_message_deflate=False,  # floats do not compress
    )


def _worker_app(settings: Settings, metrics_folder: Path | None, pool: ConnectionPool) -> ASGIApp:
    supervisor = multiprocessing.parent_process()
    if supervisor is not None:
        _stop_at_hangup()  # a terminal sends it to every process
        threading.Thread(target=_stop_after, args=[supervisor], daemon=True).start()
    app = create_app(settings, metrics_folder, pool)
    sys.setswitchinterval(0.00025)  # seconds for which a thread keeps the GIL from the event loop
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
