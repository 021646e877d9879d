"""The drop-ins follow their weights, and live in a model as PyTorch's modules do."""

import copy
import pickle
import subprocess
import sys
import weakref

import pytest

import rnncell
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

nn = torch.nn


def change_one_element(module):
    module.weight_hh_l1.data[3, 2] += 1


def change_through_numpy(module):
    module.bias_hh_l0.detach().numpy()[-1] = 2


def replace_the_data(module):
    module.weight_ih_l0.data = torch.randn(module.weight_ih_l0.shape[::-1]).T


def replace_the_parameter(module):
    module.weight_ih_l0 = nn.Parameter(torch.randn_like(module.weight_ih_l0))


def tie_two(module):
    module.weight_hh_l1 = module.weight_hh_l0


@pytest.mark.parametrize(
    "change",
    [change_one_element, change_through_numpy, replace_the_data, replace_the_parameter, tie_two],
)
def test_changed_weights_are_never_stale(change):
    def program(module):
        module(torch.randn(6, 3, 5))
        change(module)
        return trained_once(module)

    check(pair("GRU", num_layers=2), program)


def test_a_backward_uses_the_weights_of_its_forward():
    def program(module):
        x = torch.randn(6, 3, 5, requires_grad=True)
        result = module(x)
        if isinstance(module, rnncell.torch.LSTM):
            module.weight_hh_l0.data.zero_()
            module(x)
        return with_gradients(module, result, x)

    check(pair("LSTM"), program)


def test_a_second_derivative_refuses_changed_weights():
    _, module = pair("GRU")
    loss = loss_of(module(torch.randn(6, 3, 5)))
    module.weight_hh_l0.data.zero_()
    with pytest.raises(rnncell.StateError, match="weights of its forward"):
        torch.autograd.grad(loss, module.weight_hh_l0, create_graph=True)


def test_a_backward_frees_the_tape_unless_the_graph_is_retained():
    from rnncell.torch.layer import _tapes

    _, module = pair("GRU")
    y, _ = module(torch.randn(6, 3, 5))
    loss = loss_of(y)
    tape = weakref.ref(_tapes[y.grad_fn.saved_tensors[0].data_ptr()])
    loss.backward(retain_graph=True)
    once = module.weight_hh_l0.grad.clone()
    assert tape() is not None
    loss.backward()
    assert tape() is None
    assert torch.equal(module.weight_hh_l0.grad, 2 * once)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("kind", KINDS)
def test_an_optimiser_made_before_accelerate_goes_on(kind):
    theirs, ours = pair(kind)[0], pair(kind)[0]

    def program(module):
        optimiser = torch.optim.SGD(module.parameters(), 0.02, momentum=0.5)
        if module is ours:
            model = nn.Sequential(nn.ModuleDict({"rnn": module}))
            assert rnncell.torch.accelerate(model) is model
        for _ in range(4):
            optimiser.zero_grad()
            trained_once(module)
            optimiser.step()
        return list(module.parameters())

    check((theirs, ours), program)


def test_accelerate_leaves_subclasses_and_refuses_other_things():
    class Own(nn.GRU):
        pass

    assert type(rnncell.torch.accelerate(Own(2, 3))) is Own
    with pytest.raises(rnncell.TensorError, match="got OrderedDict"):
        rnncell.torch.accelerate(Own(2, 3).state_dict())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_weights_of_its_own(clone):
    def program(module):
        module(torch.randn(6, 3, 5))
        other = clone(module)
        change_one_element(other)
        assert type(other) is type(module)
        return trained_once(other), trained_once(module)

    check(pair("LSTM", num_layers=2), program)


def prune(module):
    import torch.nn.utils.prune

    torch.nn.utils.prune.l1_unstructured(module, "weight_hh_l0", 0.5)


def normalize(module):
    nn.utils.parametrizations.weight_norm(module, "weight_hh_l0")


@pytest.mark.parametrize("accelerate_first", [False, True])
@pytest.mark.parametrize("derive", [prune, normalize])
def test_weights_that_are_computed_from_others(derive, accelerate_first):
    theirs = pair("GRU")[0]
    ours = pair("GRU")[accelerate_first]
    derive(theirs)
    derive(ours)
    rnncell.torch.accelerate(ours)

    def program(module):
        trained_once(module)
        for parameter in module.parameters():
            parameter.data *= 0.5
        return trained_once(module)

    check((theirs, ours), program)


def test_a_call_with_other_weights():
    def program(module):
        doubled = {name: 2 * weight for name, weight in module.named_parameters()}
        result = torch.func.functional_call(module, doubled, torch.randn(6, 3, 5))
        return with_gradients(module, result), module(torch.randn(6, 3, 5))

    check(accelerated_pair(nn.LSTM(5, 7)), program)


@pytest.mark.slow
def test_pytorch_is_imported_on_first_use():
    program = "import sys, rnncell; assert 'torch' not in sys.modules; rnncell.torch.GRU(2, 3)"
    subprocess.run([sys.executable, "-c", program], check=True)
