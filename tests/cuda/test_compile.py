"""The kernels compile to machine code for sm_80 and sm_90, with no GPU."""

from types import SimpleNamespace

import pytest

from tests import factories, optional
from tests.engine.cases import VARIANTS

optional.module("numba_cuda")

from rnncell.cuda.emit import compiler  # noqa: E402
from rnncell.cuda.planning import planner, strategies  # noqa: E402
from rnncell.cuda.spec import CellSpec  # noqa: E402
from rnncell.cuda.tiling import Limits  # noqa: E402

pytestmark = pytest.mark.slow

GPUS = {(8, 0): Limits(108, 1, 163 << 10), (9, 0): Limits(132, 8, 227 << 10)}  # A100 and H100


@pytest.fixture(params=GPUS, ids="sm_{0[0]}{0[1]}".format)
def architecture(request, monkeypatch):
    # numba asks the current device for its architecture before it types a called function.
    device = SimpleNamespace(compute_capability=request.param)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)
    return request.param


def spec_of(variant, hidden_size):
    return CellSpec.of(factories.descriptor(hidden_size=hidden_size, **VARIANTS[variant]))


@pytest.mark.parametrize("variant", ["rnn_leaky_clip", "lstm_everything", "augru_reset_first"])
def test_the_largest_kernels_keep_to_registers_and_float32(architecture, variant):
    specs = (spec_of(variant, size) for size in range(601, 0, -10))
    spec = next(spec for spec in specs if planner.chosen_tilings(spec, GPUS[architecture]))
    tiling = planner.chosen_tilings(spec, GPUS[architecture])[-1]
    assert tiling.scope == ("cluster" if architecture >= (9, 0) else "block")
    for kernel in strategies.resident_kernel(spec, tiling), *strategies.stepwise_kernels(spec, 256):
        text = compiler.ptx(kernel, architecture)
        assert ".local" not in text, "a loop over an array did not unroll"
        assert ".f64" not in text
        assert compiler.assemble(text, architecture).startswith(b"\x7fELF")


def test_machine_code_is_kept_on_disk_by_its_parameters(architecture, monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "_folder", lambda: tmp_path)
    (stale := tmp_path / "older_sources.cubin").touch()
    kernels = [strategies.stepwise_kernels(spec_of("rnn_relu", size), 256)[0] for size in (3, 4)]
    compiled = [compiler.machine_code(kernel, architecture) for kernel in kernels]
    monkeypatch.delattr(compiler, "ptx")
    assert [compiler.machine_code(kernel, architecture) for kernel in kernels] == compiled
    assert compiled[0] != compiled[1]
    assert not stale.exists()
    (ordinary := tmp_path / "ordinary").touch()  # one user may fill a cache that another reads
    assert {path.stat().st_mode for path in tmp_path.iterdir()} == {ordinary.stat().st_mode}


def test_a_gpu_with_fewer_processors_than_two_clusters_gets_kernels():
    spec = CellSpec.of(factories.descriptor("lstm", 1, 256, direction="bidirectional"))
    assert planner.chosen_tilings(spec, GPUS[9, 0]._replace(processors=14))
