"""PyTorch's checkpoints, and what its two ONNX exporters make of common models."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rnncell
from tests import optional

torch = optional.module("torch")
nn, F = torch.nn, torch.nn.functional
prune = optional.module("torch.nn.utils.prune")
parametrize = nn.utils.parametrize
parametrizations = nn.utils.parametrizations


@pytest.fixture(autouse=True)
def seeded_and_quiet():
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        yield


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("make", "descriptor"),
    [
        (lambda: nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3), None),
        (lambda: nn.GRU(4, 6, 2, bias=False), None),
        (lambda: nn.RNN(4, 6, nonlinearity="relu"), {"activation": "relu"}),
    ],
)
def test_a_training_checkpoint(tmp_path, make, descriptor, zipped):
    module, x = make(), torch.randn(5, 2, 4)
    optimizer = torch.optim.Adam(module.parameters())
    (loss := module(x)[0].sum()).backward()
    optimizer.step()
    checkpoint = {"model": module.state_dict(), "optimizers": [optimizer.state_dict()]}
    checkpoint |= {"epoch": 3, "loss": loss}
    torch.save(checkpoint, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    y = rnncell.load(tmp_path / "model.pt", descriptor=descriptor).forward(x.numpy()).y
    assert_allclose(y, module(x)[0].detach(), atol=1e-5)


def test_bfloat16_parameters(tmp_path):
    module = nn.GRUCell(4, 6).bfloat16()
    torch.save(dict(module.named_parameters()), tmp_path / "model.pt")
    weights = rnncell.load(tmp_path / "model.pt").weights("torch")
    assert np.array_equal(weights["weight_ih"], module.weight_ih.detach().float())


def test_a_second_state_dict_is_not_dropped(tmp_path):
    parts = {"rnn": nn.GRU(4, 6).state_dict(), "head": nn.Linear(6, 1).state_dict()}
    torch.save(parts, tmp_path / "model.pt")
    with pytest.raises(rnncell.ModelFileError, match=r"'head\.weight'"):
        rnncell.load(tmp_path / "model.pt")


def test_a_single_number_beside_the_state_dict_is_not_dropped(tmp_path):
    numbers = {name: torch.tensor(2.0) for name in ("mean", "std", "val_loss")}
    torch.save({"model": nn.GRU(4, 6).state_dict()} | numbers, tmp_path / "model.pt")
    with pytest.raises(rnncell.ModelFileError, match=r"use 'mean', 'std'\. "):
        rnncell.load(tmp_path / "model.pt", descriptor={"activation_format": "ntc", "clip": None})


# How to make a weight a computed one, and the call that the refusal advises.
REPARAMETRIZATIONS = {
    "prune.remove": (lambda *place: prune.l1_unstructured(*place, 0.5), prune.remove),
    "remove_weight_norm": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
    "remove_spectral_norm": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    "remove_parametrizations": (parametrizations.weight_norm, parametrize.remove_parametrizations),
}


@pytest.mark.parametrize("remedy", REPARAMETRIZATIONS)
@pytest.mark.parametrize("stems", [("bias_ih", "bias_hh"), ("weight_ih", "weight_hh")])
def test_computed_weights_are_refused_with_a_remedy_that_works(tmp_path, remedy, stems):
    apply, remove = REPARAMETRIZATIONS[remedy]
    model = nn.ModuleDict({"rnn": nn.LSTM(4, 6, 2, bias=stems[0] == "bias_ih")}).eval()
    # Either all the biases or the whole top layer: what is left looks like a complete module.
    layers = (0, 1) if stems[0] == "bias_ih" else (1,)
    names = [f"{stem}_l{layer}" for stem in stems for layer in layers]
    for name in names:
        apply(model.rnn, name)
    path = tmp_path / "model.pt"
    torch.save(model.state_dict(), path)
    for options in ({}, {"prefix": "rnn"}, {"descriptor": {"ignore": ["*"]}}):
        with pytest.raises(rnncell.ModelFileError, match=f"{names[0]}.*{remedy}"):
            rnncell.load(path, **options)

    for name in names:
        remove(model.rnn, name)
    torch.save(model.state_dict(), path)
    x = torch.randn(5, 2, 4)
    assert_allclose(rnncell.load(path).forward(x.numpy()).y, model.rnn(x)[0].detach(), atol=1e-5)


class Model(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, 2, batch_first=True)
        self.gru = nn.GRU(4, 3, batch_first=True, bidirectional=True)
        self.first, self.last, self.one = nn.Linear(4, 4), nn.Linear(6, 5), nn.Linear(6, 1)
        self.norm, self.batch_norm = nn.LayerNorm(6), nn.BatchNorm1d(6)
        for vector in (*self.norm.parameters(), self.batch_norm.running_mean):
            nn.init.normal_(vector)
        self.compute = compute

    def forward(self, x):
        return self.compute(self, x)


MODELS = {
    "speaker embedding": lambda m, x: F.normalize(m.last(m.lstm(x)[1][0][-1]).relu()),
    "forecaster": lambda m, x: m.one(m.lstm((x - 2) / 3)[0][:, -1]) * 3 + 2,
    "tagger": lambda m, x: m.last(m.norm(m.gru(F.leaky_relu(m.first(x)))[0])).log_softmax(-1),
    "mean": lambda m, x: m.last(m.batch_norm(m.gru(x)[0].mean(1))),
    "both ends": lambda m, x: m.last(torch.cat([(y := m.gru(x)[0])[:, -1, :3], y[:, 0, 3:]], 1)),
    "summed": lambda m, x: (y := m.gru(x)[0])[..., :3] + y[..., 3:],
    "squeezed": lambda m, x: m.one(m.lstm(x)[0]).sigmoid().squeeze(-1),
    "flattened": lambda m, x: m.last(m.lstm(x)[0].reshape(-1, 6)).view(x.shape[0], -1, 5),
}
EXPORTERS = {
    "fixed sizes": {"dynamo": False},
    "open sizes": {"dynamo": False, "dynamic_axes": {"x": {0: "N", 1: "T"}}},
    "opset 11": {"dynamo": False, "dynamic_axes": {"x": {0: "N", 1: "T"}}, "opset_version": 11},
    "dynamo": {"dynamo": True, "verbose": False},
}


@pytest.mark.parametrize(
    "exporter", [*list(EXPORTERS)[:3], pytest.param("dynamo", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", MODELS)
def test_onnx_exports_serve_other_sizes_than_exported(tmp_path, name, exporter):
    if exporter == "dynamo":
        optional.module("onnxscript")
    model, path = Model(MODELS[name]).eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, (torch.ones(1, 3, 4),), path, input_names=["x"], **EXPORTERS[exporter])
    x = torch.randn(4, 9, 4)
    out, expected = rnncell.load(path).forward(x.numpy()).out, model(x).detach().numpy()
    assert_allclose(out[..., 0] if name == "squeezed" else out, expected, atol=1e-5)
