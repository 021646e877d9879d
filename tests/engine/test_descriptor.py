import pydantic
import pytest

from rnncell import Descriptor, DescriptorError
from rnncell.model.tensors import weight_shapes
from tests import factories
from tests.engine.cases import conv, dense, layer

EMBEDDING = layer("embedding", vocabulary_size=9, output_size=5, weight="table")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"kind": "qrnn"}, "kind.*qrnn"),
        ({"hidden_size": 0}, "hidden_size"),
        ({"hidden_size": 10**9}, "hidden_size"),
        ({"input_size": 4.0}, "input_size"),
        ({"num_layers": True}, "num_layers"),
        ({"hiden_size": 4}, "hiden_size"),
        ({"block_k": 0}, "block_k"),
        ({"max_steps": 0}, "max_steps"),
        ({"clip": 0.0}, "clip"),
        ({"forget_bias": float("nan")}, "forget_bias"),
        ({"dtype": "float64"}, "dtype"),
        ({"kind": "gru", "peephole": True}, "peephole is for lstm"),
        ({"kind": "gru", "forget_bias": 1.0}, "forget_bias is for lstm"),
        ({"kind": "rnn", "projection_size": 3}, "projection_size is for lstm"),
        ({"attention": True}, "attention is for gru"),
        ({"activation_alpha": 0.1}, "takes no activation_alpha"),
        ({"input_layers": [dense(3, 4)]}, "input_size is 5, but input_layers give 4"),
        ({"output_layers": [dense(6, 4)]}, r"output_layers.0 \(dense\).*7 values"),
        ({"output_layers": [layer("scale", scale=[1.0, 2.0])]}, "expected 7 numbers, got 2"),
        ({"output_layers": [layer("scale", shift=[1, "a"])]}, r"^[^;]*shift.list.1: [^;]*'a'$"),
        ({"input_layers": [layer("relu"), EMBEDDING]}, "embedding must be the first"),
        ({"output_layers": [layer("argmax"), layer("relu")]}, "argmax must be the last"),
        ({"output_layers": [layer("mean"), layer("last_step")]}, "once"),
        ({"output_layers": [layer("relu"), layer("final_states")]}, "must be the first"),
        ({"input_layers": [conv(1, 5, 3)]}, "frame_size"),
        ({"output_layers": [layer("magnitude")]}, "even number"),
        ({"output_layers": [layer("reflect_pad", left=7)]}, "shorter than the length"),
        ({"output_layers": [layer("attention")]}, "attention"),
    ],
)
def test_a_wrong_field_is_refused_by_name(fields, cause):
    with pytest.raises(DescriptorError, match=cause):
        factories.descriptor(**fields)


def test_a_descriptor_is_frozen_and_survives_json():
    descriptor = factories.descriptor(input_layers=[EMBEDDING], output_layers=[dense(7, 2)])
    assert Descriptor.model_validate_json(descriptor.model_dump_json()) == descriptor
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        descriptor.hidden_size = 8
    with pytest.raises(DescriptorError, match="output_layers"):
        descriptor.replace(hidden_size=8)


@pytest.mark.parametrize(
    "name", ["w", "x", "h0", "dr", "w_t", "gate_i", "scratch", "weight_ih_l0", "__metadata__"]
)
def test_a_layer_cannot_take_a_name_that_the_cell_uses(name):
    with pytest.raises(DescriptorError, match=f"cannot call its tensor '{name}'"):
        weight_shapes(factories.descriptor(output_layers=[dense(7, 2, weight=name)]))


def test_a_layer_cannot_take_the_name_of_a_gradient():
    with pytest.raises(DescriptorError, match="'dfc'"):
        weight_shapes(factories.descriptor(output_layers=[dense(7, 2, weight="dfc", bias="fc")]))


def test_layers_may_share_a_tensor_of_one_shape():
    tied = factories.descriptor(output_layers=[dense(7, 7), dense(7, 7)])
    assert list(weight_shapes(tied)) == ["w", "r", "b", "fc.weight", "fc.bias"]
    with pytest.raises(DescriptorError, match=r"'fc.weight', as \(7, 7\) and as \(2, 7\)"):
        weight_shapes(tied.replace(output_layers=[dense(7, 7), dense(7, 2)]))


def test_a_field_that_the_first_release_lacks_is_written_only_where_it_is_set():
    plain = Descriptor(kind="rnn", input_size=1, hidden_size=1)
    assert "needs_lengths" not in plain.model_dump_json()
    masked = plain.replace(needs_lengths=True)
    assert Descriptor.model_validate_json(masked.model_dump_json()) == masked
