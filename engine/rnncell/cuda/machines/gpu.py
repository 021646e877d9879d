"""A real GPU: its memory, launches and cuBLAS, all through CuPy."""

import contextlib
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from cupy.cuda import cublas, runtime

from rnncell.cuda.emit.compiler import ENTRY, KernelSpec, machine_code
from rnncell.cuda.machines.base import Array, Launch, StridedMatrices
from rnncell.cuda.tiling import Limits
from rnncell.errors import TensorError, UnsupportedError
from rnncell.model.number_types import as_float32

_ON_A_GPU = (2, 13)  # DLPack's codes for device memory and for managed memory
_OLDEST = (8, 0)
_CLUSTER_BLOCKS = 8  # the most blocks that every GPU with clusters allows in one
# cuBLAS takes the factors of alpha * a @ b + beta * out by address.
_SCALARS = np.ones(1, np.float32), np.zeros(1, np.float32)
_ALPHA, _BETA = (scalar.ctypes.data for scalar in _SCALARS)
# Only CuPy's pool raises OutOfMemoryError. The libraries under it each have a status for that.
_NO_MEMORY = {
    runtime.CUDARuntimeError: 2,
    cupy.cuda.driver.CUDADriverError: 2,
    cublas.CUBLASError: 3,
}


class Gpu:
    """The first of those that CUDA_VISIBLE_DEVICES leaves."""

    arrays: Any = cupy

    def __init__(self) -> None:
        try:
            facts = runtime.getDeviceProperties(0)
        except runtime.CUDARuntimeError as error:
            raise UnsupportedError(
                f"device 'cuda' needs an NVIDIA GPU and its driver: {error}"
            ) from None
        self.name = facts["name"].decode()
        self._architecture = facts["major"], facts["minor"]
        if self._architecture < _OLDEST:
            raise UnsupportedError(
                f"device 'cuda' needs compute capability 8.0, and {self.name} is older"
            )
        self.limits = Limits(
            processors=facts["multiProcessorCount"],
            cluster_blocks=_CLUSTER_BLOCKS if self._architecture >= (9, 0) else 1,
            shared_bytes=facts["sharedMemPerBlockOptin"],
        )
        self._functions: dict[KernelSpec, Any] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        try:
            with cupy.cuda.Device(0):
                yield
        except (cupy.cuda.memory.OutOfMemoryError, *_NO_MEMORY) as error:
            if not _lacks_memory(error):
                raise
            raise UnsupportedError(f"the GPU has too little free memory: {error}") from None

    def holds(self, value: object) -> bool:
        if hasattr(value, "__dlpack_device__"):
            return bool(value.__dlpack_device__()[0] in _ON_A_GPU)
        return hasattr(value, "__cuda_array_interface__")

    def view(self, name: str, value: Any) -> Array:
        return value if type(value) is cupy.ndarray else _view(name, value)

    def adopt(self, name: str, value: Any) -> Array:
        if type(value) is cupy.ndarray and _is_ready(name, value):
            return value
        with self.current():
            array = self.view(name, value)
            if _is_ready(name, array):
                return array
            as_float32(name, np.empty(0, array.dtype))  # refuses the types that the CPU refuses
            return array.astype(np.float32, order="C")

    def upload(self, array: Any) -> Array:
        return cupy.asarray(array, blocking=True)

    def keep(self, array: Any) -> Array:
        # Outside CuPy's pool, freeing waits for every stream's kernels and gives the memory back.
        with cupy.cuda.using_allocator(None):
            try:
                return self.upload(array)
            except runtime.CUDARuntimeError as error:
                if not _lacks_memory(error):
                    raise
            cupy.get_default_memory_pool().free_all_blocks()  # it hoards what earlier calls took
            return self.upload(array)

    def download(self, array: Array) -> Any:
        return cupy.asnumpy(array)

    def has_loaded(self, kernel: KernelSpec) -> bool:
        return kernel in self._functions

    def _function(self, kernel: KernelSpec) -> Any:
        if kernel in self._functions:
            return self._functions[kernel]
        module = cupy.cuda.Module()
        module.load(machine_code(kernel, self._architecture))
        function = module.get_function(ENTRY)
        room = cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        cupy.cuda.driver.funcSetAttribute(function.ptr, room, 4 * kernel.shared_floats)
        return self._functions.setdefault(kernel, function)

    def load(self, kernel: KernelSpec) -> Launch:
        function = self._function(kernel)
        block = (kernel.threads,)
        nbytes = 4 * kernel.shared_floats

        def launch(grid: tuple[int, int, int], arguments: tuple[Any, ...]) -> None:
            words = [0 if argument is None else argument for argument in arguments]
            function(grid, block, words, nbytes)

        return launch

    def clusters(self, kernel: KernelSpec) -> int:
        function = self._function(kernel).ptr
        nbytes = 4 * kernel.shared_floats
        if kernel.cluster_blocks == 1:
            occupancy = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
            return int(occupancy(function, kernel.threads, nbytes)) * self.limits.processors
        # Clusters do not reach across the chip's groups of processors, so some are left over.
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = kernel.cluster_blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes = nbytes
        error, count = driver.cuOccupancyMaxActiveClusters(function, config)
        if error:
            raise UnsupportedError(
                f"the GPU cannot run clusters of {kernel.cluster_blocks} blocks: {error!r}"
            )
        return int(count)

    def multiply(self, a: StridedMatrices, b: Array, out: Array, depth: int, exact: bool) -> None:
        directions, rows, columns = out.shape
        stride = b.shape[-1]
        floats = runtime.CUDA_R_32F
        # cuBLAS takes matrices by columns, and so sees out.T = b @ a.T.
        cublas.gemmStridedBatchedEx(
            *(cupy.cuda.get_cublas_handle(), cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N),
            *(columns, rows, depth, _ALPHA),
            *(b.data.ptr, floats, stride, columns * stride),
            *(a.array.data.ptr, floats, a.stride, a.direction_stride, _BETA),
            *(out.data.ptr, floats, columns, rows * columns, directions),
            cublas.CUBLAS_COMPUTE_32F if exact else cublas.CUBLAS_COMPUTE_32F_FAST_TF32,
            cublas.CUBLAS_GEMM_DEFAULT,
        )


def _is_ready(name: str, array: Array) -> bool:
    """Whether kernels can read the array as it is. Refuses one on another GPU."""
    if array.data.device_id != 0 and array.size:
        raise TensorError(f"{name} must be on GPU 0, and is on GPU {array.data.device_id}")
    return bool(array.dtype == np.float32 and array.flags.c_contiguous)


def _lacks_memory(error: Any) -> bool:
    return isinstance(error, MemoryError) or error.status == _NO_MEMORY[type(error)]


def _view(name: str, value: Any) -> Array:
    """Both protocols order our stream after the work that makes the array."""
    try:
        return cupy.from_dlpack(value) if hasattr(value, "__dlpack__") else cupy.asarray(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise TensorError(f"{name} is not an array that the GPU can use: {error}") from None
