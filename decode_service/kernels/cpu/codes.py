"""Gives Numba the vector operations that unpack quantized codes, and that multiply 16-bit integers.

A vector of integers has the type that one of floats has. Its *halves* are its 16-bit parts, two to a word.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types

from decode_service.kernels.cpu.simd import FLOATS, LANES, VECTOR, WORDS, emit_splat, operation

_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)
_WIDE_HALVES = ir.VectorType(ir.IntType(32), 2 * LANES)


def emit_integer_dot(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Emit `addend` plus the dot product of each word's two halves. LLVM makes that one or two instructions."""
    products = builder.mul(*(builder.sext(builder.bitcast(one, _HALVES), _WIDE_HALVES) for one in (left, right)))
    even, odd = (builder.shuffle_vector(products, products, WORDS([*range(at, 2 * LANES, 2)])) for at in (0, 1))
    return builder.bitcast(builder.add(builder.bitcast(addend, WORDS), builder.add(even, odd)), FLOATS)


def emit_fields(builder: Any, codes: Any, bits: int) -> Iterator[list[Any]]:
    """Emit the unsigned integers of so many bits that each half has, two vectors of them at a time."""
    halves = builder.bitcast(codes, _HALVES)
    for first in range(0, 16, 2 * bits):
        yield [builder.and_(builder.lshr(halves, _HALVES(at)), _HALVES(2**bits - 1)) for at in (first, first + bits)]


def _on(kind: Any, emit: Callable[..., Any], *others: Any) -> Any:
    """Make an operation that sees its vectors as integers of this kind."""

    def cast_and_emit(builder: Any, *arguments: Any) -> Any:
        cast = (builder.bitcast(one, kind) if one.type == FLOATS else one for one in arguments)
        return builder.bitcast(emit(builder, *cast), FLOATS)

    return operation(VECTOR(VECTOR, *others), cast_and_emit)


def _emit_field(builder: Any, halves: Any, index: Any, bits: Any) -> Any:
    mask = builder.sub(builder.shl(bits.type(1), bits), bits.type(1))
    shifts, masks = (
        emit_splat(builder, builder.mul(one, one.type(0x10001))) for one in (builder.mul(index, bits), mask)
    )
    return builder.and_(builder.lshr(halves, builder.bitcast(shifts, _HALVES)), builder.bitcast(masks, _HALVES))


def _emit_twice_e2m1(builder: Any, codes: Any) -> Any:
    """Emit 0, 1, 2, 3, 4, 6, 8 or 12, with the sign of bit 3. They are the greatest of m, 2m - 4 and 4m - 16."""
    value = magnitude = builder.and_(codes, _HALVES(7))
    for factor, less in ((2, 4), (4, 16)):
        line = builder.sub(builder.mul(magnitude, _HALVES(factor)), _HALVES(less))
        value = builder.select(builder.icmp_signed(">", line, value), line, value)
    return builder.select(builder.icmp_signed(">", codes, _HALVES(7)), builder.neg(value), value)


def _emit_e4m3(builder: Any, words: Any, byte: Any) -> Any:
    """Emit a byte's sign, exponent and fraction in a float's places for them, and correct the exponent's bias."""
    top = builder.shl(words, emit_splat(builder, builder.sub(byte.type(24), builder.mul(byte, byte.type(8)))))
    tiny = builder.and_(builder.ashr(top, WORDS(4)), WORDS(0x87F00000 - (1 << 32)))
    return builder.fmul(builder.bitcast(tiny, FLOATS), FLOATS(2.0**120))


field = _on(_HALVES, _emit_field, types.int32, types.int32)  # Of each half: the one with this index and so many bits.
twice_e2m1 = _on(_HALVES, _emit_twice_e2m1)
e4m3 = _on(WORDS, _emit_e4m3, types.int32)  # The float in this byte of each word.
to_floats = _on(WORDS, lambda builder, words: builder.sitofp(words, FLOATS))
# A word holds a scale, with a zero point in place of its last eight bits.
scale_of = _on(WORDS, lambda builder, words: builder.and_(words, WORDS(-0x100)))
zero_of = _on(WORDS, lambda builder, words: builder.sitofp(builder.and_(words, WORDS(0xFF)), FLOATS))
