"""Generates the inner loop of a product: a few rows by one panel, with all their sums in registers.

A row has one word for each step of the loop. A panel has, for each step, one word for each of its outputs. Usually a
word is a pair of adjacent inputs in bfloat16. Each output is summed in one fixed order, however many rows there are.
"""

from collections.abc import Callable, Iterable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from decode_service.kernels.cpu.bfloat16 import emit_dot
from decode_service.kernels.cpu.simd import FLOATS, LANES, emit_address, emit_prefetch, emit_splat


def microkernel(
    most_rows: int,
    vectors: int,
    *,
    accumulates: bool = False,
    ahead: int = 0,
    emit_step: Callable[..., Any] = emit_dot,
    emit_unpack: Callable[[Any, Any], Iterable[list[Any]]] | None = None,
    steps: int = 1,
) -> Any:
    """Make the product of up to so many rows by a panel that is so many vectors wide.

    It is called as `product(rows, pairs, x, x_at, x_stride, panel, panel_at, out, out_at, out_stride)`, with flat
    indexes. One that `accumulates` adds to `out`. Meanwhile it fetches the panel that is so many `ahead`, if any.
    `emit_step` adds the product of two vectors of words to a vector of sums. With `emit_unpack` a panel holds codes,
    and that turns each vector of them into the columns of so many `steps`.
    """
    width = 1 if emit_unpack else vectors

    def emit_rows(builder: Any, height: int, pairs: Any, x: Any, panel: Any, out: Any, strides: Any) -> None:
        index = pairs.type
        sources, targets = (
            [builder.gep(corner, [builder.mul(stride, index(row))]) for row in range(height)]
            for corner, stride in zip((x, out), strides, strict=True)
        )
        places = [
            builder.gep(builder.bitcast(target, FLOATS.as_pointer()), [index(part)])
            for target in targets
            for part in range(vectors)
        ]
        firsts = (builder.load(place, align=4) if accumulates else FLOATS([0.0] * LANES) for place in places)
        sums = [cgutils.alloca_once_value(builder, first) for first in firsts]
        lines = builder.udiv(pairs, index(steps))
        with cgutils.for_range(builder, lines) as loop:
            line = builder.gep(panel, [builder.mul(loop.index, index(width))])
            addresses = [builder.gep(line, [index(part)]) for part in range(width)]
            loaded = [builder.load(address, align=4) for address in addresses]
            for address in addresses if ahead else ():
                emit_prefetch(builder, builder.gep(address, [builder.mul(lines, index(width * ahead))]))
            for step, columns in enumerate(emit_unpack(builder, loaded[0]) if emit_unpack else [loaded]):
                at = builder.add(builder.mul(loop.index, index(steps)), index(step))
                for row, source in enumerate(sources):
                    pair = emit_splat(builder, builder.load(builder.gep(source, [at])))
                    for column, running in zip(columns, sums[row * vectors :], strict=False):
                        builder.store(emit_step(builder, column, pair, builder.load(running)), running)
        for running, place in zip(sums, places, strict=True):
            builder.store(builder.load(running), place, align=4)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, pairs, *_ = arguments
        x, panel, out = (
            emit_address(context, builder, signature.args[at], arguments[at], arguments[at + 1]) for at in (2, 5, 7)
        )
        x, panel = builder.bitcast(x, FLOATS.element.as_pointer()), builder.bitcast(panel, FLOATS.as_pointer())
        for height in range(1, most_rows + 1):
            with builder.if_then(builder.icmp_signed("==", rows, rows.type(height))):
                emit_rows(builder, height, pairs, x, panel, out, (arguments[4], arguments[9]))

    @intrinsic
    def product(
        _: Any,
        rows: Any,
        pairs: Any,
        x: Any,
        x_at: Any,
        x_stride: Any,
        panel: Any,
        panel_at: Any,
        out: Any,
        out_at: Any,
        out_stride: Any,
    ) -> Any:
        index = types.intp
        return types.void(index, index, x, index, index, panel, index, out, index, index), generate

    return product
