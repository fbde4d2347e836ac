"""Rows of a matrix as SIMD vectors inside Numba kernels.

Numba's auto-vectorizer spends more time entering and leaving a loop over 32 floats than inside it.
`view_rows` instead puts the row width into the array's type, so a kernel is compiled for that width and
`load_row` returns an entire row in registers. Vectors support `+ - * /`, `<` and `>`, with each other and
with scalars. A comparison gives 1.0 or 0.0 in each lane.

The functions marked `@intrinsic` can be called only from kernels, without their first argument. Numba calls
them at compile time with the types of the arguments; they return a signature and an LLVM code generator.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from torch import Tensor

_INT32 = ir.IntType(32)
_ALIGNMENT = 4  # Rows are only guaranteed the alignment of one float32.
_ALLOW_FMA = ("contract",)  # Allows fused multiply-add, and preserves the semantics of NaN and infinity.
_MANTISSA_BITS = 23  # Of float32.
_EXPONENT_BIAS = 127  # Of float32.
_SQRT_HALF_BITS = 0x3F3504F3  # The bit pattern of sqrt(1/2) in float32.
_MAX_EXP_ARGUMENT = 60.0  # Keeps the result of `_emit_exp` a normal float32.


def view_rows(matrix: np.ndarray | Tensor, width: int | None = None) -> np.ndarray:
    """Views contiguous floats as a one-dimensional array of rows, without copying.

    Args:
        matrix: The floats, on the CPU.
        width: The number of floats in a row. Default: the last dimension of `matrix`.
    """
    array = matrix.numpy() if isinstance(matrix, Tensor) else matrix
    return np.frombuffer(array.data, _get_row_dtype(array.dtype, width or array.shape[-1]))


@functools.cache
def _get_row_dtype(dtype: np.dtype, width: int) -> np.dtype:
    return np.dtype([("lanes", dtype, (width,))])


class Vector(types.Type):
    """The Numba type of `width` floats held in registers."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Represents a `Vector` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: Vector) -> None:
        lane_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(lane_type, vector_type.width))


@intrinsic
def load_row(typing_context: Any, array: Any, index: Any) -> Any:
    """Returns row `index` of an array made by `view_rows`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_row_address(context, builder, signature, args), align=_ALIGNMENT)

    return _get_row_type(array)(array, index), generate_code


@intrinsic
def store_row(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Overwrites row `index` of `array` with the vector `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _emit_row_address(context, builder, signature, args), align=_ALIGNMENT)

    return types.none(array, index, value), generate_code


@intrinsic
def add_to_row(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Adds the vector `value` to row `index` of `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_row_address(context, builder, signature, args)
        row = builder.load(address, align=_ALIGNMENT)
        builder.store(builder.fadd(row, args[2], flags=_ALLOW_FMA), address, align=_ALIGNMENT)

    return types.none(array, index, value), generate_code


@intrinsic
def full_like_row(typing_context: Any, array: Any, value: Any) -> Any:
    """Returns a vector with the row type of `array` and the scalar `value` in every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_broadcast(context, builder, args[1], value, signature.return_type)

    return _get_row_type(array)(array, value), generate_code


@intrinsic
def make_vector(typing_context: Any, array: Any, values: Any) -> Any:
    """Returns a vector with the row type of `array`, from a tuple `values` of one scalar for each lane."""
    vector_type = _get_row_type(array)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = ir.Constant(context.get_value_type(vector_type), None)
        for lane, value_type in enumerate(values):
            value = context.cast(builder, builder.extract_value(args[1], lane), value_type, vector_type.dtype)
            result = builder.insert_element(result, value, _INT32(lane))
        return result

    return vector_type(array, values), generate_code


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    """Returns the sum of the lanes, added in an unspecified order."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lane_type = args[0].type.element
        identity = lane_type(-0.0)
        return _emit_call(builder, "vector.reduce.fadd", lane_type, identity, args[0], flags=("reassoc",))

    return vector.dtype(vector), generate_code


@intrinsic
def get_nonzero_mask(typing_context: Any, vector: Any) -> Any:
    """Returns an integer whose bit i is set if lane i is not zero."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(_emit_is_nonzero(builder, args[0]), ir.IntType(vector.width))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(vector), generate_code


@intrinsic
def select_lanes(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Returns `if_true` in the lanes where `condition` is not zero, and `if_false` in the others."""

    def emit_select(builder: Any, mask: Any, true_value: Any, false_value: Any) -> Any:
        return builder.select(_emit_is_nonzero(builder, mask), true_value, false_value)

    return _define_elementwise(emit_select, condition, if_true, if_false)


@intrinsic
def abs_lanes(typing_context: Any, vector: Any) -> Any:
    """Returns the absolute value of each lane."""
    return _define_elementwise(lambda builder, x: _emit_call(builder, "fabs", x.type, x), vector)


@intrinsic
def relu_lanes(typing_context: Any, vector: Any) -> Any:
    """Returns zero in the negative lanes, and the other lanes unchanged. NaN is preserved."""
    return _define_elementwise(lambda builder, x: _emit_clamp(builder, x, "<", 0.0), vector)


@intrinsic
def sigmoid_lanes(typing_context: Any, vector: Any) -> Any:
    """Returns the logistic function of each lane."""

    def emit_sigmoid(builder: Any, x: Any) -> Any:
        one = _make_constant(x, 1.0)
        return builder.fdiv(one, builder.fadd(one, _emit_exp(builder, builder.fneg(x))))

    return _define_elementwise(emit_sigmoid, vector)


@intrinsic
def log_lanes(typing_context: Any, vector: Any) -> Any:
    """Returns the natural logarithm of each lane. The lanes must be positive, finite float32 values."""
    return _define_elementwise(_emit_log, vector)


def _get_row_type(array_type: Any) -> Vector:
    row_type = array_type.dtype.typeof("lanes")
    return Vector(row_type.dtype, row_type.shape[0])


def _make_constant(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


def _define_elementwise(emit: Callable[..., Any], *operand_types: Any) -> Any:
    """Returns the signature and code generator of an elementwise operation. Scalars are broadcast."""
    vector_type = next(operand_type for operand_type in operand_types if isinstance(operand_type, Vector))

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            _emit_broadcast(context, builder, operand, operand_type, vector_type)
            for operand, operand_type in zip(args, operand_types, strict=True)
        ]
        return emit(builder, *vectors)

    return vector_type(*operand_types), generate_code


def _emit_row_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emits a vector pointer to row `args[1]` of the array `args[0]`. Negative indices do not wrap around."""
    array_type, index_type = signature.args[:2]
    data = context.make_array(array_type)(context, builder, args[0]).data
    address = builder.gep(data, [context.cast(builder, args[1], index_type, types.intp)])
    return builder.bitcast(address, context.get_value_type(_get_row_type(array_type)).as_pointer())


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: Vector) -> Any:
    """Emits a vector with the scalar `value` in every lane. A vector is returned unchanged."""
    if isinstance(value_type, Vector):
        return value
    zeros = ir.Constant(context.get_value_type(vector_type), None)
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    in_first_lane = builder.insert_element(zeros, scalar, _INT32(0))
    zero_indices = ir.Constant(ir.VectorType(_INT32, vector_type.width), None)
    return builder.shuffle_vector(in_first_lane, zeros, zero_indices)


def _emit_call(builder: Any, name: str, return_type: Any, *args: Any, flags: tuple[str, ...] = ()) -> Any:
    """Emits a call of the LLVM intrinsic `name` for the vector type of the last argument."""
    vector_type = args[-1].type
    full_name = f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}"
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, full_name)
    return builder.call(function, args, fastmath=flags)


def _emit_multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return _emit_call(builder, "fmuladd", left.type, left, right, addend)


def _emit_is_nonzero(builder: Any, x: Any) -> Any:
    return builder.fcmp_unordered("!=", x, ir.Constant(x.type, None))


def _emit_comparison(symbol: str, builder: Any, left: Any, right: Any) -> Any:
    is_true = builder.fcmp_ordered(symbol, left, right)
    return builder.select(is_true, _make_constant(left, 1.0), _make_constant(left, 0.0))


def _emit_clamp(builder: Any, x: Any, symbol: str, bound: float) -> Any:
    """Emits `bound` in the lanes where the comparison `x symbol bound` is true, and `x` in the others."""
    bounds = _make_constant(x, bound)
    return builder.select(builder.fcmp_ordered(symbol, x, bounds), bounds, x)


def _emit_polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    """Emits Horner's scheme. `coefficients` starts with the constant term."""
    value = _make_constant(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = _emit_multiply_add(builder, value, x, _make_constant(x, coefficient))
    return value


def _emit_log(builder: Any, x: Any) -> Any:
    """Emits a vectorized float32 logarithm, since LLVM's intrinsic makes one scalar call for each lane.

    With x = 2^n m and m in [sqrt(1/2), sqrt(2)), log(x) = n log(2) + 2 atanh((m - 1) / (m + 1)).
    """
    bits = builder.bitcast(x, ir.VectorType(_INT32, x.type.count))
    shift = _make_constant(bits, _MANTISSA_BITS)
    exponent = builder.ashr(builder.sub(bits, _make_constant(bits, _SQRT_HALF_BITS)), shift)
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), x.type)
    one = _make_constant(x, 1.0)
    ratio = builder.fdiv(builder.fsub(mantissa, one), builder.fadd(mantissa, one))
    series = _emit_polynomial(builder, builder.fmul(ratio, ratio), [2 / power for power in (1, 3, 5, 7, 9)])
    exponent_term = builder.fmul(builder.sitofp(exponent, x.type), _make_constant(x, math.log(2)))
    return _emit_multiply_add(builder, series, ratio, exponent_term)


def _emit_exp(builder: Any, x: Any) -> Any:
    """Emits a vectorized float32 exponential, since LLVM's intrinsic makes one scalar call for each lane.

    It uses exp(x) = 2^n exp(r) with |r| <= log(2) / 2. Other dtypes use the intrinsic.
    """
    if x.type.element != ir.FloatType():
        return _emit_call(builder, "exp", x.type, x)
    x = _emit_clamp(builder, x, "<", -_MAX_EXP_ARGUMENT)
    x = _emit_clamp(builder, x, ">", _MAX_EXP_ARGUMENT)
    # Adding 1.5 * 2^23 rounds to an integer in the low bits. The bias makes that the exponent field of 2^n.
    offset = _make_constant(x, 1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS)
    shifted = _emit_multiply_add(builder, x, _make_constant(x, 1 / math.log(2)), offset)
    exponent = builder.fsub(shifted, offset)
    remainder = _emit_multiply_add(builder, exponent, _make_constant(x, -math.log(2)), x)
    series = _emit_polynomial(builder, remainder, [1 / math.factorial(power) for power in range(7)])
    bits = builder.bitcast(shifted, ir.VectorType(_INT32, x.type.count))
    power_of_two = builder.bitcast(builder.shl(bits, _make_constant(bits, _MANTISSA_BITS)), x.type)
    return builder.fmul(series, power_of_two)


def _overload_operators(operators: list[Any], emit: Callable[..., Any]) -> None:
    """Makes `emit(builder, left, right)` implement the binary `operators` if an operand is a `Vector`."""

    @intrinsic
    def apply_operator(typing_context: Any, left: Any, right: Any) -> Any:
        return _define_elementwise(emit, left, right)

    def call_intrinsic(left: Any, right: Any) -> Any:
        return apply_operator(left, right)

    def select_implementation(left: Any, right: Any) -> Any:
        return call_intrinsic if isinstance(left, Vector) or isinstance(right, Vector) else None

    # All operators share the name `call_intrinsic`, so no symbol of it may remain in the cached code.
    for binary_operator in operators:
        overload(binary_operator, jit_options={"forceinline": True})(select_implementation)


_overload_operators([operator.add, operator.iadd], lambda builder, x, y: builder.fadd(x, y, flags=_ALLOW_FMA))
_overload_operators([operator.sub], lambda builder, x, y: builder.fsub(x, y, flags=_ALLOW_FMA))
_overload_operators([operator.mul], lambda builder, x, y: builder.fmul(x, y, flags=_ALLOW_FMA))
_overload_operators([operator.truediv], lambda builder, x, y: builder.fdiv(x, y))
_overload_operators([operator.lt], functools.partial(_emit_comparison, "<"))
_overload_operators([operator.gt], functools.partial(_emit_comparison, ">"))
