"""The forward pass on an NVIDIA GPU. Only `device="cuda"` imports this package."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from rnncell.errors import UnsupportedError
from rnncell.model.descriptor import Descriptor

if TYPE_CHECKING:
    from rnncell.cuda.machines.base import Machine
    from rnncell.cuda.passes import GpuBackend


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"device 'cuda' does not run {what}: use device 'cpu'")


def backend_type(descriptor: Descriptor) -> Callable[[Descriptor], GpuBackend]:
    for dtype in (descriptor.dtype, descriptor.input_product_dtype):
        if dtype in ("int16", "int8"):
            raise refusal(f"{dtype} products")
    if descriptor.input_layers or descriptor.output_layers:
        raise refusal("layers around the cell (input_layers, output_layers)")
    machine = find_machine()  # first, for its message where a package is missing
    from rnncell.cuda.passes import GpuBackend

    return functools.partial(GpuBackend, machine)


@functools.cache
def find_machine() -> Machine:
    """The GPU, or numba's simulator where NUMBA_ENABLE_CUDASIM asks for it."""
    try:
        from numba.cuda.core import config

        if config.ENABLE_CUDASIM:
            from rnncell.cuda.machines.simulator import Simulator

            return Simulator()
        from rnncell.cuda.machines.gpu import Gpu
    except ImportError as error:
        raise UnsupportedError(
            f"device 'cuda' needs an NVIDIA GPU and the cuda extra ({error}). Run "
            "`pip install '.[cuda]'` in a clone of rnnserve, or "
            "`pip install 'rnnserve[cuda] @ git+URL'` with the URL of its repository"
        ) from None
    return Gpu()
