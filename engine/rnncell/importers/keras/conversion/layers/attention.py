"""Attention over one axis of steps. Scores are (batch, [heads,] queries, keys)."""

import math
from functools import reduce

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.keras.conversion import versions
from rnncell.importers.keras.conversion.builder import BOOL, KerasTensor
from rnncell.importers.keras.conversion.call import Converter, LayerCall, Result, tensors_in
from rnncell.importers.keras.conversion.layers.activations import masked_softmax
from rnncell.importers.source import Array


def _check_sequences(*tensors: KerasTensor) -> None:
    for x in tensors:
        if x.rank != 3:
            raise ModelFileError(f"its inputs must be (batch, steps, features), got {x.shape}")


def _lags(query: KerasTensor, key: KerasTensor) -> KerasTensor:
    """(queries, keys): by how many steps each key comes before each query."""

    def steps(x: KerasTensor) -> KerasTensor:
        return x.builder.node("Range", 0, x.sizes(1, 2).squeeze(0), 1).shaped(x.shape[1:2])

    return steps(query).unsqueeze(1) - steps(key)


def _all_of(masks: list[KerasTensor]) -> KerasTensor | None:
    return reduce(lambda left, right: left.apply("And", right), masks) if masks else None


def _scores(call: LayerCall, query: KerasTensor, key: KerasTensor) -> KerasTensor:
    has_scale = call.setting("use_scale")
    is_additive = call.class_name == "AdditiveAttention"
    if call.choice("score_mode", "dot", "concat") == "dot" and not is_additive:
        scores = query @ key.transpose(0, 2, 1)
        return scores * call.weight() if has_scale else scores
    sums = query.unsqueeze(2) + key.unsqueeze(1)
    if is_additive:
        terms = sums.apply("Tanh")
        terms = terms * call.weight(key.size(-1)) if has_scale else terms
        return terms.reduce("Sum", [-1], keepdims=False)
    terms = (sums * call.weight() if has_scale else sums).apply("Tanh")
    return terms.reduce("Sum", [-1], keepdims=False) * call.weight()


def _attention(
    call: LayerCall,
    inputs: list[KerasTensor],
    mask: list[KerasTensor | None] | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Result:
    call.ignore("dropout")
    query, value, *rest = tensors_in(inputs, [2, 3])
    key = rest[0] if rest else value
    _check_sequences(query, value, key)
    given = mask or [None, None]
    query_mask = call.mask_of(query, given[0])
    value_mask = call.mask_of(value, given[1])

    masks = [value_mask.unsqueeze(1)] if value_mask else []
    if call.setting("causal", False) or use_causal_mask:
        masks.append(_lags(query, key).apply("GreaterOrEqual", 0))
    zeroed = call.is_since(versions.ATTENTION_ZEROES_MASKED)
    weights = masked_softmax(_scores(call, query, key), _all_of(masks), zeroed)
    y = weights @ value
    if query_mask:
        y = query_mask.unsqueeze(-1).where(y, 0.0)
        y = y.masked(query_mask if call.passes_on_masks_of_lists() else None)
    return [y, weights] if return_attention_scores else y


def _multi_head_attention(
    call: LayerCall,
    query: KerasTensor,
    value: KerasTensor,
    key: KerasTensor | None = None,
    query_mask: KerasTensor | None = None,
    value_mask: KerasTensor | None = None,
    key_mask: KerasTensor | None = None,
    attention_mask: KerasTensor | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Result:
    call.ignore("query_shape", "key_shape", "value_shape", "softmax_robust_masking")
    call.choice("attention_axes", None, [1], 1)
    call.choice("use_gate", False)
    key = key or value
    _check_sequences(query, value, key)
    if attention_mask is not None:
        tensors_in(attention_mask)  # which refuses a constant
    masks_of_keys = [call.mask_of(value, value_mask), call.mask_of(key, key_mask)]
    if call.is_since(versions.ATTENTION_TAKES_MASKS_OFF):
        query_mask = query.mask
        call.conversion.lost_masks |= {query.name, value.name, key.name}
    else:
        query_mask = call.mask_of(query, query_mask)

    masks = [mask.unsqueeze(1, 2) for mask in masks_of_keys if mask]
    if query_mask:
        masks.append(query_mask.unsqueeze(1, 3))
    if attention_mask:
        allowed = attention_mask.cast(BOOL)
        masks.append(allowed.unsqueeze(1) if allowed.rank == 3 else allowed)  # for all heads
    if use_causal_mask:
        masks.append(_lags(query, key).apply("GreaterOrEqual", 0))
    window = call.setting("sliding_window", None)
    if window is not None:
        masks.append(_lags(query, key).apply("Abs").apply("Less", window))

    key_size = call.setting("key_dim")
    value_size = call.setting("value_dim") or key_size
    queries = _heads(call, "query", query, key_size) * (1 / math.sqrt(key_size))
    keys = _heads(call, "key", key, key_size)
    values = _heads(call, "value", value, value_size)
    # Without these two, Keras calls a fused attention in place of its Softmax layer.
    has_softmax_layer = bool(call.setting("dropout") or return_attention_scores)
    zeroed = has_softmax_layer and call.is_since(versions.SOFTMAX_ZEROES_MASKED)
    weights = masked_softmax(queries @ keys.transpose(0, 1, 3, 2), _all_of(masks), zeroed)
    y = _merged_heads(call, weights @ values, query).masked(query_mask)
    return [y, weights] if return_attention_scores else y


def _projection(
    call: LayerCall, folders: list[str], inputs: list[int | None], outputs: list[int | None]
) -> list[Array]:
    """A kernel as a matrix, and its bias, if it has one, as a vector."""
    names = call.weights.of_sublayer(*folders)
    if len(names) != 1 + call.setting("use_bias"):
        raise ModelFileError(f"the file lacks the weights of its {folders[0]}")
    kernel = call.named_weight(names[0], *inputs, *outputs)
    matrix = kernel.reshape(math.prod(kernel.shape[: len(inputs)]), -1)
    return [matrix, *(call.named_weight(name, *outputs).ravel() for name in names[1:])]


def _projected(x: KerasTensor, matrix: Array, bias: Array | None = None) -> KerasTensor:
    return x @ matrix if bias is None else x @ matrix + bias


def _heads(call: LayerCall, role: str, x: KerasTensor, size: int) -> KerasTensor:
    """(batch, heads, steps, size)."""
    heads = call.setting("num_heads")
    weights = _projection(call, [role, f"{role}_dense"], [x.size(-1)], [heads, size])
    return _projected(x, *weights).reshape(0, 0, heads, size).transpose(0, 2, 1, 3)


def _merged_heads(call: LayerCall, heads: KerasTensor, query: KerasTensor) -> KerasTensor:
    shape = np.array(call.setting("output_shape") or query.size(-1), ndmin=1).tolist()
    folders = ["attention_output", "output_dense"]
    weights = _projection(call, folders, [heads.size(1), heads.size(3)], shape)
    y = _projected(heads.transpose(0, 2, 1, 3).reshape(0, 0, len(weights[0])), *weights)
    return y.reshape(0, 0, *shape) if len(shape) > 1 else y


CONVERTERS: dict[str, Converter] = {
    "Attention": _attention,
    "AdditiveAttention": _attention,
    "MultiHeadAttention": _multi_head_attention,
}
