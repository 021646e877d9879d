"""What `torch.save` writes: its tensors are read as PyTorch reads them, and its code is not run."""

import argparse
import collections
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rnncell
from rnncell.importers.pytorch import checkpoints
from tests import optional

torch = optional.module("torch")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.fixture(params=["zip", "sequence", "protocol 4"])
def save(request, tmp_path):
    options = {
        "zip": {},
        "sequence": {"_use_new_zipfile_serialization": False},
        "protocol 4": {"pickle_protocol": 4},
    }

    def to_file(contents):
        torch.save(contents, tmp_path / "model.pt", **options[request.param])
        return tmp_path / "model.pt"

    return to_file


class Hyperparameters(dict):
    """As Lightning's AttributeDict."""


class History(list):
    pass


class WritesWhenCalled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class WritesWhenRestored:
    def __init__(self, path):
        self.path = str(path)

    def __setstate__(self, state):
        Path(state["path"]).touch()


BESIDE = {
    "loss": lambda: np.float32(0.3),
    "losses": lambda: np.ones(4),
    "val_ppl": lambda: torch.tensor(30.0),
    "f1": lambda: np.float64(0.9),
    "args": lambda: argparse.Namespace(hidden=6, data=Path("data"), device=torch.device("cpu")),
    "hyper_parameters": lambda: Hyperparameters(loss=nn.NLLLoss(torch.ones(2)), net=nn.GRU(1, 1)),
    "criterion": lambda: nn.CrossEntropyLoss(torch.ones(2)),
    "history": lambda: History([0.5, 0.25]),
    "counts": lambda: collections.defaultdict(list, a=[1]),
    "rng": lambda: np.random.RandomState(0).get_state(),
    "optimizer": lambda: torch.optim.SGD(nn.Linear(1, 1).parameters()),
    "scaler": lambda: torch.amp.GradScaler("cpu"),
    "amp": lambda: {"scaler": collections.OrderedDict()},
    "loss_mean": lambda: np.float64(0.3),
    "coo": lambda: torch.eye(3).to_sparse(),
    "csr": lambda: torch.eye(3).to_sparse_csr(),
    "float8": lambda: torch.ones(3).to(torch.float8_e4m3fn),
}


def test_what_training_left_beside_the_weights_is_skipped(save):
    module = nn.GRU(4, 6)
    beside = {name: make() for name, make in BESIDE.items()}
    cell = rnncell.load(save({"model": module.state_dict()} | beside))
    x = torch.randn(5, 2, 4)
    assert_allclose(cell.forward(x.numpy()).y, module(x)[0].detach(), atol=1e-5)


@pytest.mark.parametrize("kind", [WritesWhenCalled, WritesWhenRestored])
def test_no_code_runs(save, tmp_path, kind):
    written = tmp_path / "written"
    path = save({"model": nn.GRU(4, 6).state_dict(), "extra": kind(written)})
    assert rnncell.load(path).descriptor.hidden_size == 6
    assert rnncell.inspect(path).refusal is None
    assert not written.exists()

    extra = torch.load(path, weights_only=False)["extra"]  # shows that the file does hold code
    assert written.exists()
    if kind is WritesWhenCalled:
        extra.close()


def test_tensors_have_the_values_that_were_saved(save):
    whole = torch.arange(24.0).reshape(4, 6)
    labelled = torch.ones(2)
    labelled.label = "a tensor with an attribute"
    tensors = {
        "transposed": whole.T,
        "strided": whole[1::2, 2:],
        "expanded": whole[1].expand(3, 6),
        "number": whole[2, 3],
        "empty": torch.ones(0, 3),
        "parameter": nn.Parameter(whole),
        "labelled": labelled,
    }
    types = "float64 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int32 int8 uint8 uint16 bool"
    tensors |= {name: whole.to(getattr(torch, name))[1:] for name in types.split()}
    found = checkpoints.read(save(tensors)).tensors
    assert list(found) == list(tensors)
    for name, tensor in tensors.items():
        assert_array_equal(found[name].astype("f8"), tensor.detach().double().numpy(), strict=True)


def test_a_numpy_array_beside_the_weights_is_the_models(save):
    mean = np.arange(4, dtype=">f8")
    path = save({"model": nn.GRU(4, 6).state_dict(), "mean": mean})
    with pytest.raises(rnncell.ModelFileError, match="nothing would use 'mean'"):
        rnncell.load(path)
    assert_array_equal(checkpoints.read(path).tensors["mean"], mean)


class MinMaxScaler:
    def __init__(self):
        self.min_ = np.ones(4)


@pytest.mark.parametrize(
    ("name", "value"),
    [("prepare", MinMaxScaler()), ("y_scaler", argparse.Namespace(a=2)), ("std", np.float64(2))],
)
def test_a_pickled_scaler_is_not_skipped_unasked(save, name, value):
    path = save({"model": nn.GRU(4, 6).state_dict(), name: value})
    with pytest.raises(rnncell.ModelFileError, match=f"nothing would use '{name}'"):
        rnncell.load(path)
    assert name in str(rnncell.inspect(path).refusal)
    assert rnncell.load(path, descriptor={"ignore": [name]}).descriptor.hidden_size == 6


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda rnn: {"rnn": rnn, "head": nn.Sequential(nn.Linear(6, 1))}, "head.0.weight"),
        (lambda rnn: rnn | {"fc.weight": torch.eye(6).to_sparse()}, "fc.weight"),
        (lambda rnn: rnn | {"fc.weight": torch.eye(6).to_sparse(), "args": {}}, "fc.weight"),
    ],
)
def test_no_layer_is_skipped(save, make, name):
    with pytest.raises(rnncell.ModelFileError, match=f"nothing would use '{name}'"):
        rnncell.load(save(make(nn.GRU(4, 6).state_dict())))


class View:
    """Pickles as a tensor of any offset and strides, over four numbers."""

    def __init__(self, offset, shape, strides):
        self.place = offset, shape, strides

    def __reduce__(self):
        rebuild, (storage, _, _, _, *rest) = torch.ones(4).__reduce_ex__(2)
        return rebuild, (storage, *self.place, *rest)


@pytest.mark.parametrize(
    "view",
    [
        View(1, (4,), (1,)),
        View(-1, (2,), (1,)),
        View(0, (2,), (-1,)),
        View(0, (2,), (4,)),
        View(0, (5,), (2**60,)),
        View(0, (3, 3), (2**60, -(2**60))),
    ],
)
def test_a_tensor_that_reaches_outside_its_storage(save, view):
    with pytest.raises(rnncell.ModelFileError, match="damaged"):
        rnncell.load(save({"weight": view}))


def test_a_stride_that_is_no_number(save):
    with pytest.raises(rnncell.ModelFileError, match="not integers"):
        rnncell.load(save({"weight": View(0, (2**20,), ("text",))}))


def test_an_early_storage_that_is_a_slice_of_another(tmp_path):
    path = tmp_path / "model.pt"
    torch.save({"weight": torch.arange(6.0)[:3]}, path, _use_new_zipfile_serialization=False)
    # The reference to the storage ends in its size and None. Put a slice in place of the None.
    whole = b"K\x06Nt"
    sliced = b"K\x06X\x01\0\0\0vK\x02K\x04\x87t"
    path.write_bytes(path.read_bytes().replace(whole, sliced))
    assert torch.load(path, weights_only=False)["weight"].tolist() == [2, 3, 4]
    assert checkpoints.read(path).tensors["weight"].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pickle.dumps({"weight": 1}), "torch.save did not write"),
        (b"\x80\x02Nr\xff\xff\xff\x00.", "out of turn"),
        (b"\x80\x02", "damaged"),
        (b"\x80\x02" + b"".join(b"cm\n%d\n" % n for n in range(10_001)) + b".", "10,000"),
        (b"\x80\x02cm\nf\n(" + b"N" * 257 + b"tR.", "256 arguments"),
    ],
    ids=["plain", "huge index", "cut", "many classes", "many arguments"],
)
def test_other_pickles(tmp_path, data, cause):
    (tmp_path / "model.pt").write_bytes(data)
    with pytest.raises(rnncell.ModelFileError, match=cause):
        rnncell.load(tmp_path / "model.pt")
