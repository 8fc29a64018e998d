"""Gives Numba a float32 vector type, as wide as this processor's registers.

LLVM vectorizes plain loops, but does not keep a tile of sums in registers across one. These few operations let a kernel
say so itself. Addresses are an array and an index into its flat data, and nothing checks them.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model

from guiderail_shared.jit import Floats, int64, kernel

FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
_AVX512 = "+avx512f" in FEATURES
LANES = 16 if _AVX512 else 8
TILE_ROWS = 8 if _AVX512 else 6  # Two sums a row, and three operands, must fit in the registers.

FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def emit_address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    """Emit the address of an element of an array's flat data."""
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


def emit_splat(builder: Any, value: Any) -> Any:
    """Emit a vector that has one value in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, WORDS([0] * LANES))


def emit_call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    """Emit a call to the LLVM intrinsic of this name."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **options)


def emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, addend)


def emit_prefetch(builder: Any, address: Any) -> None:
    """Emit a hint to fetch an address into the level 2 cache. One that is out of bounds is harmless."""
    pointer = builder.bitcast(address, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *map(ir.IntType(32), (0, 2, 1)))


def operation(signature: Any, emit: Callable[..., Any]) -> Any:
    """Make a function for kernels to call out of the instructions that `emit(builder, *arguments)` writes."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return emit(builder, *arguments)

    typers = (
        lambda _, a: (signature, generate),
        lambda _, a, b: (signature, generate),
        lambda _, a, b, c: (signature, generate),
    )
    return intrinsic(typers[len(signature.args) - 1])


def _emit_total(builder: Any, vector: Any) -> Any:
    name, zero = f"llvm.vector.reduce.fadd.v{LANES}f32", ir.FloatType()(-0.0)
    return emit_call(builder, name, ir.FloatType(), zero, vector, fastmath=("reassoc",))


def _emit_power_of_two(builder: Any, exponent: Any) -> Any:
    biased = builder.add(builder.fptosi(exponent, WORDS), WORDS([127] * LANES))
    return builder.bitcast(builder.shl(biased, WORDS([23] * LANES)), FLOATS)


def _emit_greatest(builder: Any, vector: Any) -> Any:
    return emit_call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", ir.FloatType(), vector)


def _emit_exceeds(builder: Any, vector: Any, bound: Any) -> Any:
    return emit_call(
        builder, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), builder.fcmp_ordered(">", vector, bound)
    )


def _emit_keep_lanes(builder: Any, vector: Any, low: Any, high: Any) -> Any:
    lanes, (low, high) = WORDS([*range(LANES)]), (emit_splat(builder, bound) for bound in (low, high))
    is_kept = builder.and_(builder.icmp_signed(">=", lanes, low), builder.icmp_signed("<", lanes, high))
    return builder.select(is_kept, vector, FLOATS([-np.inf] * LANES))


def _choice(comparison: str) -> Any:
    return operation(
        VECTOR(VECTOR, VECTOR), lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, b, a), b, a)
    )


splat = operation(VECTOR(types.float32), emit_splat)
total = operation(types.float32(VECTOR), _emit_total)
fma = operation(VECTOR(VECTOR, VECTOR, VECTOR), emit_fma)
greatest = operation(types.float32(VECTOR), _emit_greatest)
exceeds = operation(types.boolean(VECTOR, VECTOR), _emit_exceeds)  # In any lane.
keep_lanes = operation(VECTOR(VECTOR, types.int32, types.int32), _emit_keep_lanes)  # The others become -inf.
minimum, maximum = _choice("<"), _choice(">")
_round = operation(VECTOR(VECTOR), lambda builder, x: emit_call(builder, f"llvm.rint.v{LANES}f32", FLOATS, x))
_power_of_two = operation(VECTOR(VECTOR), _emit_power_of_two)


def _overload(function: Any, emit: Callable[..., Any]) -> None:
    compiled = operation(VECTOR(VECTOR, VECTOR), emit)
    overload(function)(lambda a, b: (lambda a, b: compiled(a, b)) if a == b == VECTOR else None)


_overload(operator.add, ir.IRBuilder.fadd)
_overload(operator.sub, ir.IRBuilder.fsub)
_overload(operator.mul, ir.IRBuilder.fmul)
_overload(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load the vector that starts at a flat index."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = emit_address(context, builder, array, *arguments)
        return builder.load(builder.bitcast(address, FLOATS.as_pointer()), align=4)

    return VECTOR(array, types.intp), generate


@intrinsic
def broadcast(_: Any, array: Any, index: Any) -> Any:
    """Load one element into every lane."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return emit_splat(builder, builder.load(emit_address(context, builder, array, *arguments)))

    return VECTOR(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store a vector from a flat index on."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        address = emit_address(context, builder, array, *arguments[:2])
        builder.store(arguments[2], builder.bitcast(address, FLOATS.as_pointer()), align=4)

    return types.void(array, types.intp, VECTOR), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching the cache line of an element."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, emit_address(context, builder, array, *arguments))

    return types.void(array, types.intp), generate


@kernel()
def aligned(count: int) -> Floats:
    """Allocate floats from the start of a cache line, so that no vector of them straddles two."""
    spare = np.empty(count + 16, np.float32)
    first = -int64(spare.ctypes.data) % 64 // 4
    return spare[first : first + count]


@kernel(forceinline=True)
def exp(x: Any) -> Any:
    """Compute e**x to float32's precision, as 2**n times a short series in what is left of x."""
    x = minimum(maximum(x, splat(-60)), splat(60))  # Further out, products would be denormal, and slow.
    n = _round(x * splat(1.4426950408889634))
    rest = fma(n, splat(2.12194440e-4), fma(n, splat(-0.693359375), x))  # ln 2 in two parts, the first exact
    series = splat(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, splat(coefficient))
    return series * _power_of_two(n)


@kernel(forceinline=True)
def rough_exp2(x: Any) -> Any:
    """Compute 2**x for an x below 127, to one part in 16,000: enough for what is rounded to bfloat16."""
    x = maximum(x, splat(-80))
    n = _round(x)
    series = splat(0.009618129)
    for coefficient in (0.05550411, 0.2402265, 0.6931472, 1.0):  # ln(2)**k / k!
        series = fma(series, x - n, splat(coefficient))
    return series * _power_of_two(n)


@kernel(forceinline=True)
def silu_times(gate: Any, up: Any) -> Any:
    """Return `silu(gate) * up`."""
    return gate * up / (splat(1) + exp(splat(0) - gate))


@kernel(forceinline=True)
def soft_cap(x: Any, cap: float) -> Any:
    """Return `cap * tanh(x / cap)`, or `x` if the cap is 0."""
    return splat(cap) - splat(2 * cap) / (exp(x * splat(2 / cap)) + splat(1)) if cap else x
