"""Software prefetching, for CPU kernels whose random accesses would otherwise wait for memory in turn."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

PREFETCH_DISTANCE = 8  # The number of loop iterations by which a prefetch precedes its use.


@intrinsic
def prefetch_element(typing_context: Any, array: Any, index: Any) -> Any:
    """Starts to load `array[index]` of a contiguous array into the cache. Any `index` is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.gep(data, [context.cast(builder, args[1], index, types.intp)])
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # The constants select a read, all levels of the cache, and the data cache.
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), int32(0), int32(3), int32(1)])
        return context.get_dummy_value()

    return types.void(array, index), generate_code
