"""The application on uvicorn."""

import copy
import gc
import multiprocessing
import os
import signal
import threading
from multiprocessing.process import BaseProcess

import uvicorn
from starlette.types import ASGIApp

from rnnserve.http.app import create_app
from rnnserve.http.protocol import CorkedProtocol, SocketProtocol
from rnnserve.settings import Settings


def run(settings: Settings) -> None:
    """Serve until a signal comes. Each worker reads the settings from the environment."""
    logging = copy.deepcopy(uvicorn.config.LOGGING_CONFIG)
    logging["loggers"]["rnnserve"] = {"handlers": ["default"], "level": "INFO"}
    uvicorn.run(
        f"{__name__}:worker_app",
        factory=True,
        host=settings.host,
        port=settings.port,
        workers=settings.workers,
        http=CorkedProtocol,
        ws=SocketProtocol,
        lifespan="on",
        log_config=logging,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # longer than proxies keep theirs, so that they close first
        timeout_worker_healthcheck=60,  # a worker that imports on busy CPUs is not hung
        ws_max_size=settings.max_body_bytes,
        ws_per_message_deflate=False,  # floats do not compress
    )


def worker_app() -> ASGIApp:
    if supervisor := multiprocessing.parent_process():
        threading.Thread(target=_stop_after, args=[supervisor], daemon=True).start()
    app = create_app(Settings())
    gc.freeze()  # or each full collection walks all that was imported, for tens of milliseconds
    gc.set_threshold(20_000)  # a batch's objects die with it, and need no collecting
    return app


def _stop_after(supervisor: BaseProcess) -> None:
    """Workers that outlived a killed supervisor would keep its successor from the port."""
    supervisor.join()
    os.kill(os.getpid(), signal.SIGTERM)
