"""Calls to a cell in plain arrays, whatever its formats, and the comparisons that tests share."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests import factories, reference

_SEQUENCES = ("x", "attention", "dy")


def forward(cell, inputs, **options):
    return cell.forward(**packed(cell, inputs, inputs["x"]), **options)


def backward(cell, inputs, upstream, **options):
    result = forward(cell, inputs, train=True)
    return cell.backward(result, **packed(cell, upstream, inputs["x"]), **options)


def packed(cell, arrays, x):
    """Plain arguments in the cell's formats, for a call with as many steps and rows as `x`."""
    return {
        name: cell.layout("dout" if name == "dy" else name, *x.shape[:2]).pack(array)
        if name in _SEQUENCES
        else array
        for name, array in arrays.items()
    }


def unpacked(cell, arrays, x):
    return {
        name: cell.layout(name, *x.shape[:2]).unpack(array)
        for name, array in arrays.items()
        if array is not None
    }


def outputs(result, gates=True):
    """A result's arrays by name. The reference's output will do as well, and always has gates."""
    arrays = {name: getattr(result, name) for name in ("y", "h_n", "c_n", "out")}
    present = {name: array for name, array in arrays.items() if array is not None}
    return present | (result.gates or {}) if gates else present


def only(arrays, *names):
    return {name: arrays[name] for name in names}


def plain_outputs(cell, inputs, **options):
    return unpacked(cell, outputs(forward(cell, inputs, **options)), inputs["x"])


def gradients(found):
    """Gradients by the name of what they are the gradient of."""
    arrays = {name: getattr(found, "d" + name) for name in ("x", "h0", "c0", "attention")}
    return {name: array for name, array in arrays.items() if array is not None} | found.weights()


def plain_gradients(cell, inputs, upstream):
    return unpacked(cell, gradients(backward(cell, inputs, upstream)), inputs["x"])


def assert_same(actual, expected):
    """The same names, shapes, types and values."""
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)


def assert_close(actual, expected, tolerance=1e-5):
    """The same names. The `tolerance` grows with a tensor's largest value, from 1 up."""
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        wanted = np.asarray(expected[name])
        assert array.shape == wanted.shape, name
        bound = tolerance * np.abs(wanted).max(initial=1)
        assert_allclose(array, wanted, rtol=0, atol=bound, equal_nan=False, err_msg=name)


def assert_forward_matches(descriptor, steps=6, batch=3, threads=None, ragged=True, states=True):
    """Inference, and the pass that keeps the gates, against the reference and each other."""
    weights = factories.weights(descriptor)
    inputs = factories.inputs(descriptor, steps, batch, ragged=ragged, states=states)
    cell = factories.cell(descriptor, weights, threads)
    expected = outputs(reference.forward(descriptor, weights, **inputs))
    inferred, kept = plain_outputs(cell, inputs), plain_outputs(cell, inputs, gates=True)
    assert_close(kept, expected)
    assert_same(inferred, {name: kept[name] for name in inferred})


def assert_backward_matches(
    descriptor, steps=6, batch=3, threads=None, ragged=True, tolerance=1e-5
):
    """Each gradient, along a random direction, against the reference's central difference."""
    weights = factories.weights(descriptor)
    inputs = factories.inputs(descriptor, steps, batch, ragged=ragged)
    upstream = factories.upstream(reference.forward(descriptor, weights, **inputs))
    found = plain_gradients(factories.cell(descriptor, weights, threads), inputs, upstream)
    assert found.keys() == (weights | inputs).keys() - {"lengths"}
    rng = np.random.default_rng(4)
    for name, gradient in found.items():
        direction = rng.standard_normal(gradient.shape)
        expected = reference.slope(descriptor, weights, inputs, upstream, name, direction)
        # Along a standard normal direction, errors in the elements show as about their norm.
        bound = 3 * tolerance * max(np.linalg.norm(gradient), 1)
        assert abs(np.vdot(gradient, direction) - expected) <= bound, name
