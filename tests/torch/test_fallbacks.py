"""What the engine cannot do, PyTorch's own kernel does."""

import io
import re
from pathlib import Path

import onnxruntime
import pytest

from tests.torch.checks import (
    KINDS,
    accelerated_pair,
    check,
    loss_of,
    pair,
    torch,
    trained_once,
    with_gradients,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


def in_float64(module):
    return with_gradients(module, module.double()(torch.randn(6, 3, 5).double()))


def on_another_device(module):
    y, _ = module.to("meta")(torch.zeros(6, 3, 5, device="meta"))
    return torch.tensor(y.shape)


def under_autocast(module):
    with torch.autocast("cpu"):
        return module(torch.randn(6, 3, 5))


def with_nan_weight(module):
    module.weight_hh_l0.data[0, 0] = torch.nan
    return trained_once(module)


def with_nan_and_infinity_in_x(module):
    x = torch.randn(6, 3, 5)
    x[2, 0, 0] = torch.nan
    x[3, 1, 0] = torch.inf
    return with_gradients(module, module(x))


def with_no_rows(module):
    return module(torch.randn(6, 0, 5))


def step_by_step(module):
    y, h = module(torch.randn(1, 3, 5))
    return with_gradients(module, (y, module(torch.randn(1, 3, 5), h)))


def traced(module):
    file = io.BytesIO()
    torch.onnx.export(module, (torch.randn(6, 3, 5),), file, input_names=["x"], dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    return torch.tensor(session.run(None, {"x": torch.randn(6, 3, 5).numpy()})[0])


def exported(module):
    return torch.export.export(module, (torch.randn(6, 3, 5),)).module()(torch.randn(6, 3, 5))


def exported_strictly(module):
    program = torch.export.export(module, (torch.randn(6, 3, 5),), strict=True)
    return program.module()(torch.randn(6, 3, 5))


def under_func_grad(module):
    return torch.func.grad(lambda x: module(x)[0].sum())(torch.randn(6, 3, 5))


def in_forward_mode(module):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        y, _ = module(forward_ad.make_dual(torch.randn(6, 3, 5), torch.randn(6, 3, 5)))
        return tuple(forward_ad.unpack_dual(y))


def counting_operations(module):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        module(torch.randn(6, 3, 5))
    return torch.tensor(counter.get_total_flops())


@pytest.mark.parametrize(
    "program",
    [
        in_float64,
        on_another_device,
        under_autocast,
        with_nan_weight,
        with_nan_and_infinity_in_x,
        with_no_rows,
        step_by_step,
        traced,
        exported,
        pytest.param(exported_strictly, marks=pytest.mark.slow),
        under_func_grad,
        in_forward_mode,
        counting_operations,
    ],
)
def test_the_call_goes_to_pytorch(program):
    check(pair("GRU"), program, on_engine=False)


@pytest.mark.slow
def test_a_compiled_model_trains():
    step = torch.compile(lambda module: trained_once(module), backend="aot_eager")
    check(pair("LSTM"), step, on_engine=False)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_penalty_on_the_gradient(kind, is_packed):
    def program(module):
        x = torch.randn(6, 3, 5, requires_grad=True)
        given = torch.nn.utils.rnn.pack_padded_sequence(x, [6, 4, 1]) if is_packed else x
        _, states = module(given)
        loss = loss_of(module(given, states)) / 4  # the states depend on the weights too
        gradients = torch.autograd.grad(loss, [x, module.weight_hh_l0], create_graph=True)
        return with_gradients(module, [gradient**2 for gradient in gradients], x)

    check(pair(kind, num_layers=2, bidirectional=True), program)


def batched_gradients(module):
    x = torch.randn(4, 2, 5)
    return torch.autograd.functional.jacobian(lambda x: module(x)[0], x, vectorize=True)


def checkpointed(module):
    from torch.utils.checkpoint import checkpoint

    x = torch.randn(6, 3, 5, requires_grad=True)
    return with_gradients(module, checkpoint(module, x, use_reentrant=False), x)


def saving_copies(module):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        return trained_once(module)


@pytest.mark.parametrize("program", [batched_gradients, checkpointed, saving_copies])
def test_other_ways_to_a_backward(program):
    check(pair("GRU", num_layers=2), program)


def test_a_relu_network_that_overflows_shows_it():
    def program(module):
        module.weight_hh_l0.data *= 1e20
        y, _ = module(torch.randn(9, 3, 5))
        # Which unit overflows first depends on the order of a sum, so whole rows are compared.
        overflows = ~y.isfinite().all(dim=2).all(dim=0)
        assert overflows.any()
        return overflows

    check(accelerated_pair(pair("RNN", nonlinearity="relu")[0]), program)


@pytest.mark.slow
def test_the_manuals_examples_run():
    guide = (Path(__file__).parents[2] / "docs/pytorch.md").read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
