import pytest


@pytest.fixture(scope="module")
def eager_threads():
    """Share out even the smallest work, in the cells that this module makes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rnncell.cpu.planning.scheduling.schedule.GRAIN", 1)
        yield
