import pytest

from rnnserve.stores.embedded.database import stream_folder
from tests.service.stores.disks import new_disk


@pytest.fixture
def disk(tmp_path):
    """Name it before `start_app`, so that the app stops before its disk goes."""
    with new_disk(tmp_path) as disk:
        yield disk


@pytest.fixture
def reboot(monkeypatch):
    """After `reboot()`, the stores of this process believe that the machine has restarted."""
    return lambda: monkeypatch.setattr(stream_folder, "boot_id", lambda: b"another boot")
