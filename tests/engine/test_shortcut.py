"""The shortcut through a forward takes only arrays that the kernels can read as they are."""

import numpy as np
import pytest

from rnncell import TensorError
from tests import factories
from tests.engine.cases import each
from tests.engine.checks import assert_same, outputs


def misaligned(array):
    memory = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


OTHER_FORMS = {
    "float64": lambda a: a.astype(np.float64),
    "big_endian": lambda a: a.astype(">f4"),
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "misaligned": misaligned,
    "subclass": lambda a: a.view(np.recarray),
    "list": np.ndarray.tolist,
}
WRONG_SHAPES = {
    "fewer_axes": lambda a: a[0],
    "more_axes": lambda a: a[..., None],
    "narrower": lambda a: a[..., :-1].copy(),
    "same_size": lambda a: a.reshape(a.shape[::-1]),
}


def cell_and_inputs(kind="lstm"):
    descriptor = factories.descriptor(kind=kind, input_size=4, hidden_size=6)
    inputs = factories.inputs(descriptor, 3, 2)
    inputs.pop("lengths", None)
    return factories.cell(descriptor, threads=1), inputs


def shortcut_result(cell, x, h0=None, c0=None):
    return cell._for_sequences.shortcut(np.shape(x), 1)(cell._current(), x, h0, c0)


@pytest.mark.parametrize("left_out", [(), ("h0",), ("c0",), ("h0", "c0")])
def test_it_takes_ready_arrays_and_gives_the_general_result(left_out):
    cell, inputs = cell_and_inputs()
    inputs = {name: array for name, array in inputs.items() if name not in left_out}
    expected = outputs(cell.forward(**inputs, lengths=[3, 3]))
    assert_same(outputs(shortcut_result(cell, **inputs)), expected)


@each("change", OTHER_FORMS)
@pytest.mark.parametrize("name", ["x", "h0", "c0"])
def test_other_forms_are_converted(name, change):
    cell, inputs = cell_and_inputs()
    changed = inputs | {name: change(inputs[name])}
    assert shortcut_result(cell, **changed) is None
    assert_same(outputs(cell.forward(**changed)), outputs(cell.forward(**inputs)))


@each("change", WRONG_SHAPES)
@pytest.mark.parametrize("name", ["h0", "c0"])
def test_a_state_of_another_shape_is_refused(name, change):
    cell, inputs = cell_and_inputs()
    with pytest.raises(TensorError, match=f"{name} must have shape"):
        cell.forward(**inputs | {name: change(inputs[name])})


def test_a_state_that_the_cell_lacks_is_refused():
    cell, inputs = cell_and_inputs("gru")
    with pytest.raises(TensorError, match="takes no c0"):
        cell.forward(**inputs, c0=inputs["h0"])
