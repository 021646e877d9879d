"""A cell's matrix products, each of which can have a number type of its own."""

from collections.abc import Collection
from typing import Any, NamedTuple

from rnncell import Descriptor, DescriptorError


class MatrixProduct(NamedTuple):
    title: str
    dtype: str
    setting: str  # what keeps it in float32, in a descriptor


def products(descriptor: Descriptor) -> dict[str, MatrixProduct]:
    """By name, in the order in which they run."""
    return {
        name: _product(descriptor, name, dtype) for name, dtype in descriptor.product_dtypes.items()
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


def _product(descriptor: Descriptor, name: str, dtype: str) -> MatrixProduct:
    if name == "input":
        return MatrixProduct("the first input product", dtype, '"input_product_dtype": "float32"')
    if name == "recurrent":
        setting = '"dtype": "float32", and the narrow type on each other product'
        return MatrixProduct("the rest of the recurrent stack", dtype, setting)
    layers, _, index = name.partition(".")
    layer = getattr(descriptor, layers)[int(index)]
    return MatrixProduct(f"{layer.type} {layer.weight}", dtype, '"dtype": "float32" on that layer')
