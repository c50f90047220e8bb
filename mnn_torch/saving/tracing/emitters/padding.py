"""Padding, where a negative amount crops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy

from ....format.schema import OpType, PadParam, PadValueMode
from ..builder import Builder
from ..registry import aten, emits
from ..sizes import larger
from ..values import Size, Value, is_fixed

Amounts = Sequence[tuple[Size, Size]]


class ZeroPadding(NamedTuple):
    """The note on a Padding op that a convolution may take over."""

    image: Value
    amounts: Amounts


@emits(aten.constant_pad_nd.default)
def constant_pad(g: Builder, x: Value, amounts: list[Size], value: Any) -> Value:
    return pad(g, x, _by_axis(x, amounts), value)


@emits(
    aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default,
    aten.replication_pad1d.default, aten.replication_pad2d.default, aten.replication_pad3d.default,
)  # fmt: skip
def mirror_or_repeat(g: Builder, x: Value, amounts: list[Size]) -> Value:
    mode = PadValueMode.REFLECT if "reflection" in g.job.place.op else PadValueMode.EDGE
    pairs = _by_axis(x, amounts)
    # MNN fills the outer axes wrongly if there are three.
    for axes in (range(x.rank - 2, x.rank), range(x.rank - 2)):
        some = [pair if axis in axes else (0, 0) for axis, pair in enumerate(pairs)]
        x = pad(g, x, some, mode=mode)
    return x


def pad(
    g: Builder, x: Value, amounts: Amounts, value: Any = 0, mode: PadValueMode = PadValueMode.CONSTANT
) -> Value:
    """Pad by a pair of amounts for each axis."""
    if x.numel == 0:
        return g.expand(
            g.value(value, x.dtype), tuple(n + sum(p) for n, p in zip(x.shape, amounts, strict=True))
        )
    if x.order:
        inner = [amounts[x.order.index(axis)] for axis in range(x.rank)]
        return g.permute(pad(g, g.unpermuted(x), inner, value, mode), x.order)
    added = [(larger(before, 0), larger(after, 0)) for before, after in amounts]
    y = x
    if any(amount != 0 for pair in added for amount in pair):
        flat = [amount for pair in added for amount in pair]
        more = [g.sizes.vector(flat), *([] if value == 0 else [g.plain(g.value(value, x.dtype))])]
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, added, strict=True))
        wire = g.packed(x) if x.is_packed else g.plain(x)
        padded = g.add(OpType.Padding, PadParam(mode), [wire, *more], shape, wire.dtype, wire.layout)
        if value == 0 and mode == PadValueMode.CONSTANT and is_fixed(*flat) and x.rank in (3, 4):
            padded.step.note = ZeroPadding(g.as_image(x), added)
        y = Value(padded.shape, x.dtype, padded)
    for axis, (before, after) in enumerate(amounts):
        if not (sympy.sympify(before).is_nonnegative and sympy.sympify(after).is_nonnegative):
            y = g.slice(y, axis, larger(-before, 0), x.shape[axis] + before + after)
    return y


def _by_axis(x: Value, amounts: list[Size]) -> Amounts:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    return [(0, 0)] * (x.rank - len(pairs)) + pairs[::-1]
