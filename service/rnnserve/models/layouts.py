"""A cell's layouts and memory needs, as replies."""

from contextlib import suppress
from typing import Final

import rnncell
from rnnserve.wire.problems import Problem
from rnnserve.wire.replies import LayoutInfo, Layouts

_KINDS: Final = ("forward", "backward_data", "backward_weights", "backward")


def describe_all(cell: rnncell.Cell, steps: int | None, batch: int | None) -> Layouts:
    layouts = cell.layouts(steps, batch)
    reply: Layouts = {"layouts": {name: _describe(each) for name, each in layouts.items()}}
    if "y" in layouts:  # so steps and batch are known
        reply["workspace_size"] = cell.workspace_size(steps, batch)
        reply["scratch_size"] = {}
        with suppress(rnncell.UnsupportedError):  # not every cell has a backward
            for kind in _KINDS:
                reply["scratch_size"][kind] = cell.scratch_size(kind, steps, batch)
    return reply


def describe(cell: rnncell.Cell, tensor: str, steps: int | None, batch: int | None) -> LayoutInfo:
    if tensor not in (known := cell.layouts(0, 0)):
        raise Problem(
            "tensor_not_found",
            f"this cell has no tensor {tensor!r:.260}; it has {', '.join(known):.600}",
        )
    return _describe(cell.layout(tensor, steps, batch))


def _describe(layout: rnncell.Layout) -> LayoutInfo:
    return {
        "name": layout.name,
        "shape": list(layout.shape),
        "axes": list(layout.axes),
        "dtype": layout.dtype,
        "format": layout.format,
        "gates": list(layout.gates),
        "blocks": layout.blocks,
        "warnings": list(layout.warnings),
        "plain_shape": list(layout.plain_shape),
        "nbytes": layout.nbytes,
    }
