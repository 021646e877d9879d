"""`from_torch` against the module itself, and the lines that `load` shows for what it refuses."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rnncell
from tests import optional

torch = optional.module("torch")
nn = torch.nn

FILES = Path(__file__).parent / "user_files"


@pytest.fixture(autouse=True)
def seeded_and_quiet():
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        yield


class Net(nn.Module):
    def __init__(self, compute, **layers):
        super().__init__()
        self.compute = compute
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x, state=None):
        return self.compute(self, x) if state is None else self.compute(self, x, state)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, batch_first=True)
        self.dropout = nn.Dropout(0.5)
        self.fc = nn.Linear(6, 3)

    def forward(self, x):
        return self.fc(self.dropout(self.lstm(x)[0]))


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 4)

    def forward(self, x):
        h = torch.zeros_like(x[0])
        for step in range(x.shape[0]):
            h = torch.tanh(self.cell(h) + x[step])
        return h


def expected_of(module, *inputs):
    with torch.no_grad():
        return module.eval()(*inputs)


def assert_serves_and_streams(model, module, x):
    expected = expected_of(module, x)
    assert_allclose(model.forward(x.numpy()).out, expected, atol=1e-5)
    stream = model.stream()
    chunks = [stream.step(chunk.numpy()) for chunk in x[0].split(4)]
    assert_allclose(np.concatenate(chunks), expected[0], atol=1e-5)


@pytest.mark.parametrize("example", [torch.zeros(1, 1, 4), (torch.ones(4, 4, 4),)])
def test_a_chain_is_a_cell(example):
    module = Tagger()
    cell = rnncell.from_torch(module, example)
    assert isinstance(cell, rnncell.Cell)
    assert_serves_and_streams(cell, module, torch.randn(2, 9, 4))


def test_anything_else_is_a_graph():
    module = Net(lambda m, x: m.gru(x)[0] + x, gru=nn.GRU(4, 4, batch_first=True))
    graph = rnncell.from_torch(module, torch.zeros(1, 5, 4))
    assert isinstance(graph, rnncell.Graph)
    assert_serves_and_streams(graph, module, torch.randn(2, 9, 4))


def test_ids_stay_within_the_vocabulary():
    layers = {"embed": nn.Embedding(3, 4), "tagger": Tagger()}
    module = Net(lambda m, x: m.tagger(m.embed(x)), **layers)
    model = rnncell.from_torch(module, torch.tensor([[2, 1]]))
    assert_serves_and_streams(model, module, torch.randint(3, (2, 9)))


def test_states_share_the_batch_of_x():
    module = nn.LSTM(4, 6)
    zeros = torch.zeros(1, 1, 6)
    graph = rnncell.from_torch(module, (torch.zeros(1, 1, 4), (zeros, zeros)), graph=True)
    x, h0, c0 = torch.randn(7, 2, 4), torch.randn(1, 2, 6), torch.randn(1, 2, 6)
    found = graph.run({"input": x.numpy(), "hx_0": h0.numpy(), "hx_1": c0.numpy()})
    y, states = expected_of(module, x, (h0, c0))
    for name, expected in zip(["out", "out_1", "out_2"], [y, *states], strict=True):
        assert_allclose(found[name], expected, atol=1e-5)
    assert graph.states == {"hx_0": "out_1", "hx_1": "out_2"}


def test_packed_sequences():
    def compute(m, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        return nn.utils.rnn.pad_packed_sequence(m.gru(packed)[0], batch_first=True)[0]

    module = Net(compute, gru=nn.GRU(4, 6))
    model = rnncell.from_torch(module, (torch.zeros(2, 3, 4), torch.tensor([3, 2])))
    x, lengths = torch.randn(3, 8, 4), torch.tensor([8, 4, 1])
    out = model.forward(x.numpy(), lengths=lengths.numpy()).out
    assert_allclose(out, expected_of(module, x, lengths), atol=1e-5)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_module_with_our_own_layers(kind):
    layer = getattr(optional.module("rnncell.torch"), kind)(4, 6, 2, batch_first=True)
    module = Net(lambda m, x: m.fc(m.rnn(x)[0]), rnn=layer, fc=nn.Linear(6, 3))
    module(torch.ones(2, 3, 4)).sum().backward()  # as after training
    cell = rnncell.from_torch(module, torch.zeros(1, 2, 4))
    assert isinstance(cell, rnncell.Cell)
    assert_serves_and_streams(cell, module, torch.randn(2, 9, 4))


def test_a_descriptor_is_read_as_by_load():
    example = torch.zeros(1, 2, 4)
    assert rnncell.from_torch(Tagger(), example, {"max_batch": 3}).descriptor.max_batch == 3
    with pytest.raises(rnncell.DescriptorError, match="int8 would apply to none"):
        rnncell.from_torch(Tagger(), example, dtype="int8", graph=True)


def test_the_module_is_left_as_it_was():
    layers = {"tagger": Tagger(), "norm": nn.BatchNorm1d(3)}
    module = Net(lambda m, x: m.norm(m.tagger(x)[:, -1]), **layers).double()
    module.tagger.fc.eval()
    modes = [part.training for part in module.modules()]
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    random_state = torch.get_rng_state()
    rnncell.from_torch(module, torch.ones(2, 3, 4).double())
    assert [part.training for part in module.modules()] == modes
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def pruned(module):
    optional.module("torch.nn.utils.prune").l1_unstructured(module.lstm, "weight_hh_l0", 0.5)
    return module


@pytest.mark.parametrize(
    "wrap",
    [
        pruned,
        nn.DataParallel,
        pytest.param(lambda module: torch.compile(module, backend="eager"), marks=pytest.mark.slow),
    ],
)
def test_modules_as_training_leaves_them(wrap):
    module = Tagger()
    model = rnncell.from_torch(wrap(module), torch.zeros(1, 2, 4))
    assert_serves_and_streams(model, module, torch.randn(2, 9, 4))


def test_a_module_of_one_step_with_named_results():
    def compute(m, x, h):
        h = m.cell(x, h)
        return {"y": m.fc(h), "h": h}

    module = Net(compute, cell=nn.GRUCell(4, 6), fc=nn.Linear(6, 2))
    stream = rnncell.from_torch(module, (torch.zeros(1, 4), torch.zeros(1, 6))).stream()
    h = torch.zeros(1, 6)
    for x in torch.randn(3, 1, 4):
        y, h = expected_of(module, x, h).values()
        assert_allclose(stream.step(x.numpy()), y, atol=1e-5)


def remembering(m, x):
    y, m.h = m.gru(x, getattr(m, "h", None))
    return y


def branching(m, x):
    y = m.tagger(x)
    return y if x.shape[1] < 3 else -y


@pytest.mark.parametrize(
    ("make", "example", "cause"),
    [
        (lambda: Net(branching, tagger=Tagger()), torch.zeros(1, 2, 4), r"other.*x \(1, 5, 4\)"),
        (lambda: Net(remembering, gru=nn.GRU(4, 6)), torch.zeros(2, 1, 4), "state between calls"),
        (Looping, torch.zeros(2, 1, 4), "other results.*module of one step"),
        (Tagger, torch.zeros(1, 2, 5), "fails on the example.*Expected 4"),
        (Tagger, np.zeros((1, 2, 4)), "must be a torch.Tensor"),
        (lambda: Tagger().state_dict(), torch.zeros(1, 2, 4), "got a OrderedDict$"),
        (lambda: nn.LSTM(4, 6, proj_size=2), torch.zeros(1, 2, 4), "cannot export.*projections"),
    ],
)
def test_refusals(make, example, cause):
    with pytest.raises(rnncell.Error, match=cause):
        rnncell.from_torch(make(), example)


class Gated(nn.Module):
    """Loud input takes a branch that neither the example nor the export's check would take."""

    def forward(self, x):
        if x.abs().max() > 100:
            return x / 100
        return x + 1


def through_a_buffer(m, x):
    buffer = torch.zeros(1)
    buffer[0] = x.max()
    return x * max(buffer.item(), 100)


def through_a_view(m, x):
    buffer = torch.zeros(2)
    buffer[:1].add_(x.max())
    return x * max(buffer[0].item(), 100)


@pytest.mark.parametrize(
    "module",
    [
        Gated(),
        Net(through_a_buffer),
        Net(through_a_view),
        Net(lambda m, x: x / x.data.max().clamp(min=100)),
        Net(lambda m, x: x / torch.tensor([x.max()]).clamp(min=100)),
        Net(lambda m, x: x / x.new_tensor([x.max()]).clamp(min=100)),
        Net(lambda m, x: x / max(float(x.max()), 100)),
        Net(lambda m, x: x / max(*x.flatten().tolist(), 100)),
        Net(lambda m, x: x / int(max(np.asarray(x).max(), 100))),
        Net(lambda m, x: x * [1, 2][(x.max() > 100).long()]),
        Net(lambda m, x: x / int(max(np.from_dlpack(x).max(), 100))),
        Net(lambda m, x: x + 1 if torch.equal(x.clamp(-100, 100), x) else x / 100),
        Net(lambda m, x: x + 1 if x.clamp(-100, 100).allclose(x) else x / 100),
        Net(lambda m, x: x / 100 if (x.max() > 100).is_nonzero() else x + 1),
        Net(lambda m, x: x / 100 if 300 in x else x + 1),
    ],
)
def test_python_that_reads_the_inputs_values_is_refused_by_its_line(module):
    with pytest.raises(rnncell.ModelFileError, match=r"values in Python, at .*test_modules.py:\d+"):
        rnncell.from_torch(module, torch.zeros(2, 4))


def quieted(x):
    return torch.cond(x.max() > 100, lambda: x / 100, lambda: x.clone())


CONTROL_FLOW = {
    "values": lambda m, x: quieted(x),
    "beyond the example": lambda m, x: quieted(x) if x.shape[0] > 2 else x.clone(),
    "size": lambda m, x: torch.cond(x.shape[1] > 100, lambda: x / 100, lambda: x.clone()),
    "loop": lambda m, x: torch.while_loop(lambda x: x.max() > 100, lambda x: (x / 2,), (x,))[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("compute", CONTROL_FLOW.values(), ids=CONTROL_FLOW)
def test_pytorchs_control_flow_is_refused_and_the_advice_works(tmp_path, compute):
    optional.module("onnxscript")
    module = Net(compute).eval()
    with pytest.raises(rnncell.ModelFileError, match=r"Export it with torch\.onnx\.export"):
        rnncell.from_torch(module, torch.zeros(2, 4))

    path = tmp_path / "model.onnx"
    torch.onnx.export(module, (torch.zeros(3, 4),), path, dynamic_shapes=({1: "width"},))
    graph = rnncell.load(path)
    for x in torch.randn(3, 5), 300 * torch.randn(3, 200):
        assert_allclose(graph.forward(x.numpy()).out, expected_of(module, x), atol=1e-5)


def test_a_read_that_only_another_size_reaches_is_refused():
    module = Net(lambda m, x: x / max(float(x.max()), 100) if x.shape[0] > 2 else x / 100)
    with pytest.raises(rnncell.ModelFileError, match="values in Python"):
        rnncell.from_torch(module, torch.zeros(2, 4))


def test_an_annotation_may_name_what_is_not_imported():
    class Annotated(Tagger):
        def forward(self, x: Tensor):  # noqa: F821
            return super().forward(x)

    module = Annotated()
    model = rnncell.from_torch(module, torch.zeros(1, 2, 4))
    assert_serves_and_streams(model, module, torch.randn(2, 9, 4))


def test_assertions_and_reads_that_tracing_follows_are_allowed():
    def compute(m, x, lengths):
        assert not x.isnan().any()
        is_real = torch.arange(lengths.max())[None] < lengths[:, None]
        return x[:, : lengths.max()] * is_real * m.fc.bias[0].item()

    module = Net(compute, fc=nn.Linear(1, 1))
    graph = rnncell.from_torch(module, (torch.zeros(2, 3), torch.tensor([3, 2])))
    x, lengths = torch.randn(3, 8), torch.tensor([6, 4, 1])
    out = graph.run({"x": x.numpy(), "state": lengths.numpy()})["out"]
    assert_allclose(out, expected_of(module, x, lengths), atol=1e-6)


def load_by_the_advice(given, what, **variables):
    """Runs the lines in the refusal, and loads the file that they write."""
    with pytest.raises(rnncell.Error, match=what) as refusal:
        rnncell.load(given)
    message = str(refusal.value)
    assert len(message) < 900
    variables |= {"rnncell": rnncell, "torch": torch, "path": given}
    for line in re.findall(r"`([^`]+\))`", message):
        exec(line, variables)
    return rnncell.load(re.findall(r"'(model\.\w+)'", message)[-1])


@pytest.mark.parametrize(
    "what",
    [
        "PyTorch module",
        "state_dict",
        "pickled module",
        "TorchScript",
        pytest.param("pt2", marks=pytest.mark.slow),
    ],
)
def test_the_lines_for_pytorch_work(tmp_path, monkeypatch, what):
    monkeypatch.chdir(tmp_path)
    module, example = Tagger().eval(), torch.zeros(2, 5, 4)
    variables = {"example": example}
    given = "given.pt2" if what == "pt2" else "given.pt"
    if what == "PyTorch module":
        given = variables["module"] = module
    elif what == "state_dict":
        given = variables["state_dict"] = module.state_dict()
        variables["module"] = Tagger()
    elif what == "pickled module":
        torch.save(module, given)
    elif what == "TorchScript":
        # Today's PyTorch has these two only under private names.
        torch.jit._trace.trace(module, example).save(given)
        monkeypatch.setattr(torch.jit, "load", torch.jit._serialization.load, raising=False)
    else:
        optional.module("onnxscript")
        torch.export.save(torch.export.export(module, (example,)), given)
    model = load_by_the_advice(given, what, **variables)
    assert_serves_and_streams(model, module, torch.randn(3, 9, 4))


@pytest.mark.slow
@pytest.mark.parametrize("what", ["TFLite", "SavedModel", "Keras model"])
def test_the_lines_for_tensorflow_work(tmp_path, monkeypatch, what):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = optional.module("keras")
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.GRU(3)])
    Path("saved").mkdir()
    Path("saved/saved_model.pb").write_bytes(b"\x08\x01")
    given = {
        "TFLite": FILES / "k2-tflite/model.tflite",
        "SavedModel": "saved",
        "Keras model": model,
    }
    x = torch.randn(2, 5, 4)
    out = load_by_the_advice(given[what], what, model=model).forward(x.numpy()).out
    assert_allclose(out, model(x).detach(), atol=1e-5)


def module_of(name):
    """The module that a checkpoint of user_files came from, with its weights."""
    weights = torch.load(FILES / name / "model.pt", weights_only=True)

    def lstm(prefix, layers=1):
        gates, inputs = weights[f"{prefix}.weight_ih_l0"].shape
        return nn.LSTM(inputs, gates // 4, layers, batch_first=True)

    fc = nn.Linear(*reversed(weights["fc.weight"].shape))
    if name == "pt-widths":
        module = Net(lambda m, x: m.fc(m.b(m.a(x)[0])[0][:, -1]), a=lstm("a"), b=lstm("b"), fc=fc)
    else:
        layers = {"lstm": lstm("lstm", 2 if name == "pt-state-dict-bare" else 1), "fc": fc}
        layers["bn"] = nn.BatchNorm1d(fc.in_features) if "bn.bias" in weights else nn.Identity()
        module = Net(lambda m, x: m.fc(m.bn(m.lstm(x)[0][:, -1])), **layers)
    if name == "pt-weight-norm":
        nn.utils.parametrizations.weight_norm(module.lstm, "weight_hh_l0")
    module.load_state_dict(weights)
    return module


@pytest.mark.parametrize(
    "name", ["pt-widths", "pt-forgot-layer", "pt-weight-norm", "pt-state-dict-bare"]
)
def test_the_lines_for_refused_checkpoints_work(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with np.load(FILES / name / "case.npz") as case:
        x, expected = case["in_x"], case["out_out"]
    variables = {"module": module_of(name), "example": torch.tensor(x[:1, :2])}
    model = load_by_the_advice(FILES / name / "model.pt", "the module itself", **variables)
    assert_allclose(model.forward(x).out, expected, atol=1e-5)
