"""A cell's matrix products, each of which can have a number type of its own."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from rnncell import Descriptor, DescriptorError


class MatrixProduct(NamedTuple):
    title: str
    dtype: str
    setting: str  # what keeps it in float32, in a descriptor


def products(descriptor: Descriptor) -> dict[str, MatrixProduct]:
    """By name, in the order in which they run."""
    first = descriptor.input_product_dtype or descriptor.dtype
    rest = '"dtype": "float32", and the narrow type on each other product'
    return {
        **dict(_of_layers(descriptor, "input_layers")),
        "input": MatrixProduct(
            "the first input product", first, '"input_product_dtype": "float32"'
        ),
        "recurrent": MatrixProduct("the rest of the recurrent stack", descriptor.dtype, rest),
        **dict(_of_layers(descriptor, "output_layers")),
    }


def in_float32(descriptor: Descriptor, names: Collection[str]) -> Descriptor:
    """The descriptor with these products in float32, and the others as they were."""
    known = products(descriptor)
    if unknown := set(names) - known.keys():
        raise DescriptorError(f"there is no product {min(unknown)!r}, only {', '.join(known)}")
    dtypes = dict.fromkeys(names, "float32")
    if "recurrent" in dtypes:  # its field is the others' default, so they must state their own
        dtypes = {name: product.dtype for name, product in known.items()} | dtypes
    fields: dict[str, Any] = descriptor.model_dump()
    for name, dtype in dtypes.items():
        layers, is_layer, index = name.partition(".")
        if is_layer:
            fields[layers][int(index)]["dtype"] = dtype
        else:
            fields["dtype" if name == "recurrent" else "input_product_dtype"] = dtype
    return Descriptor(**fields)


def _of_layers(descriptor: Descriptor, field: str) -> Iterator[tuple[str, MatrixProduct]]:
    for index, layer in enumerate(getattr(descriptor, field)):
        if layer.type in ("dense", "conv1d"):
            title, setting = f"{layer.type} {layer.weight}", '"dtype": "float32" on that layer'
            yield f"{field}.{index}", MatrixProduct(title, descriptor.dtype_of(layer), setting)
