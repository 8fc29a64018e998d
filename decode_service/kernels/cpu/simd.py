"""Gives Numba a float32 vector type, as wide as this processor's registers.

LLVM vectorizes plain loops, but does not keep a tile of sums in registers across one. These few operations let a kernel
say so itself. Addresses are an array and an index into its flat data, and nothing checks them.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model

from guiderail_shared.jit import kernel

_AVX512 = "+avx512f" in (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES)
LANES = 16 if _AVX512 else 8
TILE_ROWS = 8 if _AVX512 else 6  # Two sums a row, and three operands, must fit in the registers.

FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


_vector = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def emit_address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    """Emit the address of an element of an array's flat data."""
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


def emit_splat(builder: Any, value: Any) -> Any:
    """Emit a vector that has one value in every lane."""
    first = builder.insert_element(FLOATS(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, WORDS([0] * LANES))


def emit_call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    """Emit a call to the LLVM intrinsic of this name."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **options)


def emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, addend)


def _operation(signature: Any, emit: Callable[..., Any]) -> Any:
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


def _choice(comparison: str) -> Any:
    return _operation(
        _vector(_vector, _vector), lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, b, a), b, a)
    )


splat = _operation(_vector(types.float32), emit_splat)
total = _operation(types.float32(_vector), _emit_total)
fma = _operation(_vector(_vector, _vector, _vector), emit_fma)
greatest = _operation(types.float32(_vector), _emit_greatest)
minimum, maximum = _choice("<"), _choice(">")
_round = _operation(_vector(_vector), lambda builder, x: emit_call(builder, f"llvm.rint.v{LANES}f32", FLOATS, x))
_power_of_two = _operation(_vector(_vector), _emit_power_of_two)


def _overload(function: Any, emit: Callable[..., Any]) -> None:
    operation = _operation(_vector(_vector, _vector), emit)
    overload(function)(lambda a, b: (lambda a, b: operation(a, b)) if a == b == _vector else None)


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

    return _vector(array, types.intp), generate


@intrinsic
def broadcast(_: Any, array: Any, index: Any) -> Any:
    """Load one element into every lane."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return emit_splat(builder, builder.load(emit_address(context, builder, array, *arguments)))

    return _vector(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store a vector from a flat index on."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        address = emit_address(context, builder, array, *arguments[:2])
        builder.store(arguments[2], builder.bitcast(address, FLOATS.as_pointer()), align=4)

    return types.void(array, types.intp, _vector), generate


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
def soft_cap(x: Any, cap: float) -> Any:
    """Return `cap * tanh(x / cap)`, or `x` if the cap is 0."""
    return splat(cap) - splat(2 * cap) / (exp(x * splat(2 / cap)) + splat(1)) if cap else x
