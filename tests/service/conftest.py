import contextlib
import os

import pytest

import rnncell
from rnnserve.http.app import create_app
from rnnserve.support.settings import Settings
from tests.service.api import Api
from tests.service.cluster import Redis
from tests.service.in_process import serving
from tests.service.servers import Server


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch):
    """The developer's settings stay out, and the service's thread count stays in."""
    for field in Settings.model_fields:
        if (name := f"RNNSERVE_{field.upper()}") in os.environ:
            monkeypatch.delenv(name)
    threads = rnncell.get_num_threads()
    yield
    rnncell.set_num_threads(threads)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def data_dir(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as server:
        yield server


@pytest.fixture
def start_app(data_dir):
    """`start_app(**settings)` runs the app in this process. A second call restarts it."""
    with contextlib.ExitStack() as running:

        def start(**settings):
            running.close()
            settings = Settings(**{"data_dir": data_dir} | settings)
            return Api(running.enter_context(serving(settings, create_app(settings))))

        yield start


@pytest.fixture
def api(start_app):
    return start_app()


@pytest.fixture
def start_server(data_dir):
    """`start_server(*args, env={}, **settings)` runs a real server until the test ends."""
    with contextlib.ExitStack() as running:

        def start(*args, **settings):
            server = Server(data_dir, *args, **settings)
            running.callback(server.api.http.close)
            running.callback(server.kill)
            return server.start()

        yield start
