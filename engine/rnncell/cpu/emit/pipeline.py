"""numba's compiler, without the work that kernels have no use for.

By default each function is optimised three times and turned into machine code, even a helper that
is only ever inlined. That is a third of the wait on an empty cache.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _KernelLibrary(JITCodeLibrary):
    """Optimised once, as a whole. The earlier rounds remove reference counts, which it lacks."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _HelperLibrary(_KernelLibrary):
    """Stays as it was lowered, for kernels to link in. It has no machine code of its own."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> Any:
        """numba would write the address of the helper's globals into that machine code."""
        return SimpleNamespace(set_env=lambda *_: None)


class KernelCompiler(Compiler):
    library_type: Any = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        library = self.library_type(self.state.targetctx.codegen(), function.__qualname__)
        library.enable_object_caching()
        self.state.library = library
        return super().compile_extra(function)  # type: ignore[no-untyped-call]


class HelperCompiler(KernelCompiler):
    library_type = _HelperLibrary
