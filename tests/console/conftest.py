import contextlib

import numpy as np
import pytest
import safetensors.numpy

from tests import optional
from tests.browser import chromium
from tests.console.tabs import Tab
from tests.service.servers import Server


@pytest.fixture(scope="session")
def recording(shared):
    """Ten seconds of noisy speech at 16 kHz."""
    case = safetensors.numpy.load_file(shared / "models/silero_vad/case.safetensors")
    return case["pcm"].astype(np.float32) / 32768


@pytest.fixture(scope="session")
def recording_file(recording, tmp_path_factory):
    path = tmp_path_factory.mktemp("sounds") / "noisy.wav"
    optional.module("soundfile").write(path, recording, 16_000, "PCM_16")
    return path


@pytest.fixture(scope="module")
def browser(recording_file):
    with chromium(microphone=recording_file) as browser:
        yield browser


@pytest.fixture(scope="module")
def start_server(tmp_path_factory):
    """`start_server(*args, **settings)` runs a real server until the module's tests end."""
    with contextlib.ExitStack() as running:

        def start(*args, **settings):
            server = Server(tmp_path_factory.mktemp("server") / "data", *args, **settings)
            running.callback(server.api.http.close)
            running.callback(server.kill)
            return server.start()

        yield start


@pytest.fixture
def open_tab(browser, server):
    """Opens an address of the console. Each tab's conduct is checked when the test ends."""
    tabs = []

    def open_tab(address="", key=None, **options):
        tab = Tab(browser.new_context(**options), server.url)
        tabs.append(tab)
        if key:  # as signing in does, without its second load of the page
            tab.page.add_init_script(f"sessionStorage.setItem('rnnserve-key', '{key}')")
        tab.go(address)
        return tab

    yield open_tab
    with contextlib.ExitStack() as checks:
        for tab in tabs:
            checks.callback(tab.page.context.close)
            checks.callback(tab.assert_good_conduct)
