"""The decorator that compiles every CPU kernel."""

import uuid
from collections.abc import Callable
from typing import Any

import numba
from numba.core.compiler import Compiler

from oneshot.ops.kernel_cache import create_kernel_cache


class UniqueSymbolCompiler(Compiler):
    """Gives each compiled function a symbol name that no other process can generate.

    Numba distinguishes the specializations of a function by two per-process counters: one for the function,
    and one for each record dtype, such as the rows of `oneshot.ops.simd`. Two processes can therefore cache
    the code for different row widths under one symbol, and a process that loads both calls the wrong code.
    """

    def define_pipelines(self) -> Any:
        self.state.func_id.unique_id = uuid.uuid4().int
        return super().define_pipelines()


def cpu_kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles `function` with Numba on first use, to serial code that releases the GIL, and caches it.

    Parallelism comes from `oneshot.runtime.threads`: Numba's parallel mode kills forked DataLoader workers
    and resets PyTorch's thread count.
    """
    kernel = numba.njit(nogil=True, error_model="numpy", pipeline_class=UniqueSymbolCompiler, **options)(
        function
    )
    kernel._cache = create_kernel_cache(function)  # `cache=True` would assign Numba's own class here.
    return kernel


def cpu_leaf_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `cpu_kernel`, for a `function` that neither allocates nor returns an array.

    It is compiled without reference counting, whose atomic operations would dominate a short loop.
    """
    return cpu_kernel(function, _nrt=False, forceinline=True)
