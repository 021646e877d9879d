import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests import optional

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# No deadline: an example's first run may compile a kernel.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder that holds the real models (`models/`) and exports (`onnx-exports/`)."""
    folder = os.environ.get("RNNSERVE_SHARED") or optional.missing("RNNSERVE_SHARED")
    return Path(folder).resolve(strict=True)


@pytest.fixture(autouse=True)
def _ordinary_child_processes(monkeypatch):
    """A service that an earlier test ran in this process has set this for its own children."""
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
