"""The reference that every other test trusts, held to PyTorch and ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rnncell.model.weights.native import Weights
from tests import factories, optional, reference
from tests.engine import peers
from tests.engine.cases import IN_ONNX, IN_TORCH, TORCH_STACKS, conv, dense, each, layer

LENGTHS = np.array([4, 6, 1])


@each("stack", TORCH_STACKS)
@each("variant", IN_TORCH)
def test_cells_match_pytorch(variant, stack):
    torch = optional.module("torch")
    descriptor = factories.descriptor(**variant, **stack)
    module = peers.torch_module(descriptor)
    weights = Weights(descriptor, module.state_dict()).plain
    inputs = factories.inputs(descriptor)
    tensors = {name: torch.tensor(array).double() for name, array in inputs.items()}
    expected = peers.torch_forward(module, **tensors, lengths=LENGTHS)
    output = reference.forward(descriptor, weights, **inputs, lengths=LENGTHS)
    for ours, theirs in zip(output, expected, strict=False):
        if theirs is not None:  # the two biases were added in float32
            assert_allclose(ours, theirs.detach(), rtol=0, atol=2e-7)


@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
@each("variant", IN_ONNX)
def test_variants_match_onnxruntime(variant, direction):
    descriptor = factories.descriptor(**variant, direction=direction)
    weights, inputs = factories.weights(descriptor), factories.inputs(descriptor)
    expected = peers.onnxruntime_forward(descriptor, weights, **inputs, lengths=LENGTHS)
    output = reference.forward(descriptor, weights, **inputs, lengths=LENGTHS)
    for ours, theirs in zip(output, expected, strict=False):
        if theirs is not None:
            assert_allclose(ours, theirs, rtol=0, atol=2e-6)


def test_layers_match_pytorch():
    torch = optional.module("torch")
    functional = torch.nn.functional
    descriptor = factories.descriptor(
        "rnn",
        frame_size=20,
        input_layers=[
            layer("reflect_pad", left=2, right=5),
            conv(1, 6, 8, "stft", stride=4, bias=None),
            layer("magnitude"),
            layer("reflect_pad", left=1),
            conv(3, 4, 3, stride=2, padding=1),
            layer("elu", alpha=0.7),
            layer("layer_norm", weight="gain", bias="offset"),
            dense(12, 5),
        ],
        output_layers=[layer("softmax"), layer("l2_norm"), layer("log_softmax")],
    )
    weights = factories.weights(descriptor)
    x = factories.inputs(descriptor, steps=4, batch=1)["x"]
    w = {name: torch.tensor(array).double() for name, array in weights.items()}
    v = functional.pad(torch.tensor(x).double(), (2, 5), "reflect")
    v = functional.conv1d(v, w["stft.weight"], stride=4)
    v = functional.pad(torch.hypot(v[:, :3], v[:, 3:]), (1, 0), "reflect")
    v = functional.elu(functional.conv1d(v, w["conv.weight"], w["conv.bias"], 2, 1), 0.7)
    v = functional.layer_norm(v.flatten(1), (12,), w["gain"], w["offset"])
    v = functional.linear(v, w["fc.weight"], w["fc.bias"])
    y = reference.forward(factories.descriptor("rnn"), weights, v[:, None].numpy()).y
    out = functional.normalize(torch.tensor(y).softmax(-1), dim=-1).log_softmax(-1)
    output = reference.forward(descriptor, weights, x)
    assert_allclose(output.y, y, rtol=0, atol=1e-12)
    assert_allclose(output.out, out, rtol=0, atol=1e-12)


def test_differences_match_autograd():
    torch = optional.module("torch")
    descriptor = factories.descriptor("gru")
    module = peers.torch_module(descriptor)
    weights = dict(Weights(descriptor, module.state_dict()).plain)
    inputs = factories.inputs(descriptor)
    upstream = factories.upstream(reference.forward(descriptor, weights, **inputs))
    y, h_n = module(*(torch.tensor(array).double() for array in inputs.values()))
    torch.autograd.backward([y, h_n], [torch.tensor(array).double() for array in upstream.values()])
    differences = reference.gradient(descriptor, weights, inputs, upstream, "w")
    assert_allclose(differences, module.weight_ih_l0.grad.T, rtol=0, atol=1e-6)


def test_independent_stacks_are_two_one_way_cells():
    both = factories.descriptor(direction="bidirectional_sum", stacking="independent", num_layers=2)
    weights, x = factories.weights(both), factories.inputs(both)["x"]
    reverse = {n.removesuffix("_reverse"): a for n, a in weights.items() if n.endswith("_reverse")}
    one_way = factories.descriptor(num_layers=2)
    ahead = reference.forward(one_way, weights, x).y
    behind = reference.forward(one_way, reverse, x[::-1]).y[::-1]
    assert_allclose(reference.forward(both, weights, x).y, ahead + behind, rtol=0, atol=1e-14)


def test_attention_of_0_is_a_gru_and_of_1_takes_the_candidate():
    descriptor = factories.descriptor("gru", attention=True)
    weights, x = factories.weights(descriptor), factories.inputs(descriptor)["x"]
    none = reference.forward(descriptor, weights, x, attention=np.zeros((6, 3)))
    full = reference.forward(descriptor, weights, x, attention=np.ones((6, 3)))
    assert np.array_equal(none.y, reference.forward(factories.descriptor("gru"), weights, x).y)
    assert np.array_equal(full.y, full.gates["gate_n"])
