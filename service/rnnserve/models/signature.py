"""What a cell's forward takes and gives, with the sizes that a call chooses left open."""

from functools import lru_cache
from typing import NamedTuple

import rnncell

ANY = -1
BATCH_AXES = ("N", "Nb", "bn")


class Port(NamedTuple):
    dtype: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    is_optional: bool


class Signature(NamedTuple):
    inputs: dict[str, Port]
    outputs: dict[str, Port]  # the main one first


@lru_cache(maxsize=256)
def signature(cell: rnncell.Cell) -> Signature:
    """`cell` should have no weights, since the cache keeps it."""
    layouts = cell.layouts(1, 1)

    def ports(*names: str) -> dict[str, Port]:
        return {name: _port(layouts[name]) for name in names if name in layouts}

    return Signature(
        ports("x", "attention", "h0", "c0", "lengths"),
        ports("out" if cell.descriptor.output_layers else "y", "h_n", "c_n"),
    )


def steps_and_batch(axes: tuple[str, ...], shape: tuple[int, ...]) -> tuple[int, int]:
    sizes = dict(zip(axes, shape, strict=True))
    return sizes["T"], sizes["N"] if "N" in sizes else sizes["Nb"] * sizes["bn"]


def _port(layout: rnncell.Layout) -> Port:
    sizes = zip(layout.axes, layout.shape, strict=True)
    shape = tuple(ANY if axis in ("T", *BATCH_AXES) else size for axis, size in sizes)
    return Port(layout.dtype, layout.axes, shape, layout.name in ("h0", "c0", "lengths"))
