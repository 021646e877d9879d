"""Dense layers, embeddings, Masking, TimeDistributed, and layers that act in training alone."""

from onnx import TensorProto

from rnncell.errors import ModelFileError
from rnncell.importers.keras.conversion import versions
from rnncell.importers.keras.conversion.builder import FLOAT, INT, KerasTensor, concatenate
from rnncell.importers.keras.conversion.call import Converter, LayerCall, tensors_in
from rnncell.importers.keras.conversion.layers.activations import activated

_TRAINING_ONLY = (
    *("Dropout", "SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D", "AlphaDropout"),
    *("GaussianDropout", "GaussianNoise", "ActivityRegularization", "Identity"),
)


def _check_plain_weights(call: LayerCall) -> None:
    if call.setting("quantization_config", None) or call.setting("lora_rank", None):
        raise ModelFileError("quantized and LoRA layers are not supported")


def _dense(call: LayerCall, x: KerasTensor) -> KerasTensor:
    _check_plain_weights(call)
    units = call.setting("units")
    y = x.cast(FLOAT) @ call.weight(x.size(-1), units)
    if call.setting("use_bias"):
        y += call.weight(units)
    return activated(call, y).masked(x.mask)


def _embedding(call: LayerCall, ids: KerasTensor) -> KerasTensor:
    _check_plain_weights(call)
    call.ignore("input_length")
    if call.layer["config"].get("dtype") == "int32":  # of the ids, in Keras 2.0
        call.ignore("dtype")
    table = call.weight(call.setting("input_dim"), call.setting("output_dim"))
    indices = ids if ids.type == TensorProto.INT32 else ids.cast(INT)
    y = ids.builder.node("Gather", table, indices)
    if not call.setting("mask_zero"):
        return y
    call.made_mask()
    return y.masked(ids.cast(FLOAT).apply("Equal", 0.0).apply("Not"))


def _masking(call: LayerCall, x: KerasTensor) -> KerasTensor:
    call.made_mask()
    values = x.cast(FLOAT)
    mask = values.apply("Equal", float(call.setting("mask_value"))).apply("Not").any([-1])
    if call.conversion.chain is None:  # a cell never reads the steps past a length
        values = mask.unsqueeze(-1).where(values, 0.0)
    return values.masked(mask)


def _training_only(call: LayerCall, x: KerasTensor) -> KerasTensor:
    call.ignore("rate", "noise_shape", "data_format", "stddev", "l1", "l2")
    drops_mask = x.mask and call.class_name == "Identity" and not call.is_since(versions.KERAS_3)
    return x.masked(None) if drops_mask else x


def _time_distributed(
    call: LayerCall, x: KerasTensor, mask: KerasTensor | None = None
) -> KerasTensor:
    layer = call.setting("layer")
    weights = call.weights.of_wrapped("layer")
    mask = call.mask_of(x, mask)
    if layer["class_name"] == "Dense":  # which acts on each step as it is
        (y,) = tensors_in(call.conversion.call(layer, weights, x.masked(mask)))
        inner_mask = y.mask
    else:
        rows = _as_rows(x).masked(_as_rows(mask) if mask else None)
        (result,) = tensors_in(call.conversion.call(layer, weights, rows), [1])
        y = _as_steps(result, x)
        inner_mask = _as_steps(result.mask, x) if result.mask else None

    if mask is None and inner_mask is None:
        return y
    if call.is_since(versions.KERAS_3):
        return y.masked(None if call.is_since(versions.RECURRENT_LAYERS_DROP_MASKS) else mask)
    if inner_mask is None and mask and mask.rank > 2:
        return y.masked(mask.any(range(2, mask.rank)))
    return y.masked(inner_mask or mask)


def _as_rows(x: KerasTensor) -> KerasTensor:
    """(batch, steps, ...) as (batch * steps, ...)."""
    sizes = concatenate([x.builder.constant([-1]), x.sizes(2)], 0)
    return x.apply("Reshape", sizes).shaped((None, *x.shape[2:]))


def _as_steps(rows: KerasTensor, x: KerasTensor) -> KerasTensor:
    """The reverse, with the batch and the steps of `x`."""
    sizes = concatenate([x.sizes(0, 2), rows.sizes(1)], 0)
    return rows.apply("Reshape", sizes).shaped((*x.shape[:2], *rows.shape[1:]))


CONVERTERS: dict[str, Converter] = {
    "Dense": _dense,
    "Embedding": _embedding,
    "Masking": _masking,
    "TimeDistributed": _time_distributed,
    **dict.fromkeys(_TRAINING_ONLY, _training_only),
}
