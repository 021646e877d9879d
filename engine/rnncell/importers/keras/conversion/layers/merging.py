"""Layers that join several tensors."""

from functools import reduce

from rnncell.errors import ModelFileError
from rnncell.importers.keras.conversion import versions
from rnncell.importers.keras.conversion.builder import BOOL, FLOAT, KerasTensor, concatenate
from rnncell.importers.keras.conversion.call import Converter, LayerCall, tensors_in
from rnncell.importers.keras.conversion.layers.normalization import KERAS_EPSILON, unit_length

_OPERATORS = {
    "Add": "Add",
    "Average": "Add",
    "Subtract": "Sub",
    "Multiply": "Mul",
    "Maximum": "Max",
    "Minimum": "Min",
}


def _elementwise(call: LayerCall, inputs: list[KerasTensor]) -> KerasTensor:
    op = _OPERATORS[call.class_name]
    inputs = tensors_in(inputs, [2] if op == "Sub" else [])
    rank = max(x.rank for x in inputs)
    # Keras gives an input of lower rank its new axes right after the batch.
    values = [x.cast(FLOAT).unsqueeze(*range(1, 1 + rank - x.rank)) for x in inputs]
    masks = [x.mask for x in inputs if x.mask]
    if masks and call.is_since(versions.MERGED_MASKS_UNITE) and op in ("Mul", "Max", "Min"):
        y = _skipping_masked(op, values, [x.mask for x in inputs])
    else:
        y = _joined(op, values)
    if call.class_name == "Average":
        y /= float(len(inputs))

    if not masks or not call.passes_on_masks_of_lists():
        return y
    if not call.is_since(versions.MERGED_MASKS_UNITE):
        return y.masked(_joined("And", masks))
    return y.masked(_joined("Or", masks) if len(masks) == len(inputs) else None)


def _skipping_masked(
    op: str, values: list[KerasTensor], masks: list[KerasTensor | None]
) -> KerasTensor:
    """At each step, a product, maximum or minimum of the inputs that are not masked there."""
    is_real = [mask.unsqueeze(-1) if mask else None for mask in masks]
    y = values[0]
    any_real = is_real[0]
    if op == "Mul" and any_real:
        y = any_real.where(y, 1.0)
    for x, real in zip(values[1:], is_real[1:], strict=True):
        if real:
            x = real.where(x, 1.0 if op == "Mul" else y)
        if any_real and op != "Mul":
            y = any_real.where(y, x)
        any_real = any_real.apply("Or", real) if any_real and real else None
        y = y.apply(op, x)
    return any_real.where(y, 0.0) if op == "Mul" and any_real else y


def _joined(op: str, tensors: list[KerasTensor]) -> KerasTensor:
    return reduce(lambda left, right: left.apply(op, right), tensors)


def _concatenate(call: LayerCall, inputs: list[KerasTensor]) -> KerasTensor:
    inputs = tensors_in(inputs)
    axis = inputs[0].axis(call.setting("axis"))
    is_mixed = len({x.type for x in inputs}) > 1
    y = concatenate([x.cast(FLOAT) if is_mixed else x for x in inputs], axis)
    if not any(x.mask for x in inputs) or not call.passes_on_masks_of_lists():
        return y
    masks = [_mask_or_all_real(x) for x in inputs]
    if axis < y.rank - 1:
        return y.masked(concatenate(masks, axis))
    return y.masked(_joined("Or" if call.is_since(versions.MERGED_MASKS_UNITE) else "And", masks))


def _mask_or_all_real(x: KerasTensor) -> KerasTensor:
    if x.mask is None:
        all_real = x.builder.constant(True, BOOL).apply("Expand", x.sizes(0, -1))
        return all_real.shaped(x.shape[:-1])
    if x.mask.rank != x.rank - 1:
        raise ModelFileError(f"its input is {x.shape}, and a mask of {x.mask.shape} does not fit")
    return x.mask


def _dot(call: LayerCall, inputs: list[KerasTensor]) -> KerasTensor:
    left, right = (x.cast(FLOAT) for x in tensors_in(inputs, [2]))
    axes = call.setting("axes")
    left_axis, right_axis = [axes, axes] if isinstance(axes, int) else axes
    if max(left.rank, right.rank) > 3:
        raise ModelFileError("only inputs of two or three axes are supported")
    if call.setting("normalize"):
        epsilon = KERAS_EPSILON if call.is_since(versions.KERAS_3) else 1e-6
        left = unit_length(left, [left_axis], epsilon)
        right = unit_length(right, [right_axis], epsilon)
    rows = left.unsqueeze(1) if left.rank == 2 else left.move_axis(left_axis, 2)
    columns = right.unsqueeze(2) if right.rank == 2 else right.move_axis(right_axis, 1)
    product = rows @ columns
    if left.rank == 2:
        return product.squeeze(1)
    return product.squeeze(2) if right.rank == 2 else product


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_OPERATORS, _elementwise),
    "Concatenate": _concatenate,
    "Dot": _dot,
}
