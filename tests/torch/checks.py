"""Runs one program on PyTorch's module and on ours, and compares all that comes out."""

import copy
from unittest import mock

import rnncell
from tests import optional

torch = optional.module("torch")

KINDS = ["RNN", "LSTM", "GRU"]


def pair(kind, *sizes, **options):
    """PyTorch's module and ours, with equal weights."""
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(*sizes or (5, 7), **options)
    ours = getattr(rnncell.torch, kind)(*sizes or (5, 7), **options)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def accelerated_pair(theirs):
    return theirs, rnncell.torch.accelerate(copy.deepcopy(theirs))


def leaves(value):
    """The tensors in a result, in order."""
    if isinstance(value, tuple | list):
        return [leaf for member in value for leaf in leaves(member)]
    return [] if value is None else [value]


def loss_of(result):
    """A random weighted sum, so that every element has a gradient of its own."""
    floats = [leaf for leaf in leaves(result) if leaf.is_floating_point()]
    return sum((leaf * torch.randn(leaf.shape)).sum() for leaf in floats)


def with_gradients(module, result, *inputs):
    loss_of(result).backward()
    return result, [tensor.grad for tensor in (*leaves(inputs), *module.parameters())]


def trained_once(module):
    x = torch.randn(6, 3, 5, requires_grad=True)
    return with_gradients(module, module(x), x)


def check(modules, program, *, on_engine=True):
    """`on_engine` says whether ours must use the engine, or must leave the work to PyTorch."""
    theirs, ours = modules
    torch.manual_seed(1)
    expected = program(theirs)
    torch.manual_seed(1)
    forward = rnncell.Cell.forward
    with mock.patch.object(rnncell.Cell, "forward", autospec=True, side_effect=forward) as spy:
        found = program(ours)
    assert spy.called == on_engine
    assert leaves(expected)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5, equal_nan=True)
