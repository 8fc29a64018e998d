"""Gives Numba the bfloat16 instructions of AVX-512, and emulates them where they are missing or slow.

They work on *pairs*: two bfloat16 in a 32-bit word, the first in its low half. A vector of pairs has the type that one
of floats has, and lives in an array of int32. Nothing but `emit_dot` does arithmetic on it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from decode_service.kernels.cpu.simd import (
    FEATURES,
    FLOATS,
    LANES,
    VECTOR,
    WORDS,
    emit_address,
    emit_call,
    emit_fma,
    operation,
)

# Only AMD has SSE4a. Intel's processors run the dot product at half the speed of the multiply-adds that it replaces.
IS_NATIVE = {"+avx512f", "+avx512bf16", "+sse4a"} <= set(FEATURES)

_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)


def emit_dot(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Emit `addend` plus the dot product of each lane's two pairs, summed in float32."""
    left, right = builder.bitcast(left, WORDS), builder.bitcast(right, WORDS)
    if IS_NATIVE:
        return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, addend, left, right)
    for widen, operand in ((builder.and_, -0x10000), (builder.shl, 16)):
        ours, theirs = (builder.bitcast(widen(pairs, WORDS([operand] * LANES)), FLOATS) for pairs in (left, right))
        addend = emit_fma(builder, ours, theirs, addend)
    return addend


def _emit_shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(order))(order))


def _emit_zip(builder: Any, first: Any, second: Any, half: int) -> Any:
    """Emit the elements of one half of two vectors, in turns."""
    count = first.type.count
    order = [half * count // 2 + index // 2 + index % 2 * count for index in range(count)]
    return _emit_shuffle(builder, first, second, order)


def _emit_rounded(builder: Any, floats: Any) -> Any:
    """Emit the nearest bfloat16 to each float, with ties to even."""
    bits, sixteen = builder.bitcast(floats, WORDS), WORDS([16] * LANES)
    is_odd = builder.and_(builder.lshr(bits, sixteen), WORDS([1] * LANES))
    rounded = builder.lshr(builder.add(builder.add(bits, WORDS([0x7FFF] * LANES)), is_odd), sixteen)
    kept = builder.select(builder.fcmp_unordered("uno", floats, floats), WORDS([0x7FC0] * LANES), rounded)
    return builder.trunc(kept, ir.VectorType(ir.IntType(16), LANES))


def _emit_narrow(builder: Any, first: Any, second: Any) -> Any:
    if IS_NATIVE:
        halves = emit_call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, second, first)
    else:
        halves = _emit_shuffle(
            builder, _emit_rounded(builder, first), _emit_rounded(builder, second), [*range(2 * LANES)]
        )
    return builder.bitcast(halves, FLOATS)


def _zip(half: int) -> Any:
    def emit(builder: Any, first: Any, second: Any) -> Any:
        zipped = _emit_zip(builder, builder.bitcast(first, _HALVES), builder.bitcast(second, _HALVES), half)
        return builder.bitcast(zipped, FLOATS)

    return operation(VECTOR(VECTOR, VECTOR), emit)


# Rounds two vectors of floats to one of pairs, in their order.
narrow = operation(VECTOR(VECTOR, VECTOR), _emit_narrow)
# Pair each bfloat16 of one vector with that of another, for the vectors' first halves and for their second.
zip_low, zip_high = _zip(0), _zip(1)


@intrinsic
def transpose(_: Any, source: Any, starts: Any, first: Any, offset: Any, target: Any, corner: Any, stride: Any) -> Any:
    """Transpose a square of words. Its row `n` is the vector of `source` at `starts[first + n] + offset`.

    Its column `n` goes to `target` at `corner + n * stride`.
    """

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        source_array, start_array, first, offset, target_array, corner, stride = arguments
        vectors = []
        for row in map(first.type, range(LANES)):
            start = builder.load(emit_address(context, builder, starts, start_array, builder.add(first, row)))
            address = emit_address(context, builder, source, source_array, builder.add(start, offset))
            vectors.append(builder.load(builder.bitcast(address, WORDS.as_pointer()), align=4))
        for _round in range(LANES.bit_length() - 1):
            partners = zip(vectors[: LANES // 2], vectors[LANES // 2 :], strict=True)
            vectors = [_emit_zip(builder, *both, half) for both in partners for half in (0, 1)]
        for column, vector in enumerate(vectors):
            at = builder.add(corner, builder.mul(stride, stride.type(column)))
            address = emit_address(context, builder, target, target_array, at)
            builder.store(vector, builder.bitcast(address, WORDS.as_pointer()), align=4)

    return types.void(source, starts, types.intp, types.intp, target, types.intp, types.intp), generate
