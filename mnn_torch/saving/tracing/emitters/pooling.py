"""Pooling. MNN's op is given only the windows that it lays as torch does."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ....format.schema import AvgPoolCountType, OpType, Pool, PoolType
from ..builder import Builder
from ..registry import aten, emits
from ..sizes import larger
from ..values import Size, Unsupported, Value, is_fixed
from .matrices import matmul
from .padding import pad
from .reduction import mean

Ints = Sequence[int]


class Span(NamedTuple):
    """The windows along one axis."""

    kernel: int
    stride: int
    padding: int
    count: Size
    dilation: int = 1

    def overhang(self, size: Size) -> Size:
        """How far the last window reaches past the padding."""
        reach = (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return larger(reach - size - 2 * self.padding, 0)


def _spans(g: Builder, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)) -> list[Span]:
    if not is_fixed(*kernel, *stride, *padding):
        raise Unsupported("with a window that depends on free sizes")
    count = 3 if "3d" in g.job.place.op else 2
    out = g.out if isinstance(g.out, Value) else g.out[0]
    k, s, p, d = (list(x) * (count // len(x)) for x in (kernel, stride or kernel, padding, dilation))
    return [Span(*row) for row in zip(k, s, p, out.shape[-count:], d, strict=True)]


@emits(aten.max_pool2d.default, aten.max_pool3d.default)
def max_pool(
    g: Builder, x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool
) -> Value:
    spans = _spans(g, kernel, stride, padding, dilation)
    if any(span.dilation != 1 for span in spans) or not x.is_float:
        return _largest(g, _windows(g, x, spans, ceil, _lowest(x)))
    if ceil:
        x = _pad(
            g,
            x,
            [(0, span.overhang(n)) for span, n in zip(spans, x.shape[-len(spans) :], strict=True)],
            -math.inf,
        )
    return _pool(g, x, spans, PoolType.MAXPOOL)


@emits(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def max_pool_with_indices(g: Builder, x: Value, *settings: Any) -> list[Value]:
    """MNN's own indices are wrong with padding."""
    spans, ceil = _spans(g, *settings[:4]), settings[4]
    best, plane = max_pool(g, x, *settings), x.shape[-len(spans) :]
    best = g.reshape(best, g.out[0].shape)
    places = g.reshape(g.arange(math.prod(plane)), plane)
    found = g.value(0, torch.int64)
    pairs = zip(_windows(g, x, spans, ceil, _lowest(x)), _windows(g, places, spans, ceil, -1), strict=True)
    for values, positions in list(pairs)[::-1]:
        inside = g.binary("GREATER_EQUAL", positions, 0)
        found = g.where(
            g.binary("MINIMUM", g.binary("GREATER_EQUAL", values, best), inside), positions, found
        )
    return [best, found]


@emits(aten.avg_pool2d.default, aten.avg_pool3d.default)
def avg_pool(
    g: Builder,
    x: Value,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil: bool,
    counts_padding: bool,
    divisor: Any,
) -> Value:
    spans = _spans(g, kernel, stride, padding)
    sizes, area = x.shape[-len(spans) :], math.prod(span.kernel for span in spans)
    overhangs = [span.overhang(n) if ceil else 0 for span, n in zip(spans, sizes, strict=True)]
    if divisor is None and all(amount == 0 for amount in overhangs):
        return _pool(g, x, spans, PoolType.AVEPOOL, counts_padding)
    y = _pool(g, _pad(g, x, [(0, amount) for amount in overhangs], 0), spans, PoolType.AVEPOOL)
    if divisor is not None:
        return g.binary("MUL", y, area / divisor)
    for axis, (span, size) in enumerate(zip(spans, sizes, strict=True)):
        margin = span.padding * counts_padding
        starts = g.binary("SUB", g.binary("MUL", g.arange(span.count), span.stride), span.padding)
        stops = g.binary("MINIMUM", g.binary("ADD", starts, span.kernel), size + margin)
        counts = g.cast(g.binary("SUB", stops, g.binary("MAXIMUM", starts, -margin)), x.dtype)
        counts = g.reshape(counts, (span.count, *[1] * (len(spans) - axis - 1)))
        y = g.binary("MUL", y, g.binary("REALDIV", span.kernel, counts))
    return y


@emits(aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(g: Builder, x: Value, counts: list[Size]) -> Value:
    first = x.rank - len(counts)
    pairs = list(zip(x.shape[first:], counts, strict=True))
    if all(m == 1 for m in counts):
        return mean(g, x, range(first, x.rank))
    if is_fixed(*x.shape[first:], *counts) and all(n % m == 0 for n, m in pairs):
        return _pool(g, x, [Span(n // m, n // m, 0, m) for n, m in pairs], PoolType.AVEPOOL)
    for axis, (n, m) in enumerate(pairs, first):
        inside = g.cast(_adaptive_windows(g, n, m), x.dtype)
        x = along(g, x, axis, g.binary("REALDIV", inside, g.reduce("SUM", inside, [0])))
    return x


@emits(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(g: Builder, x: Value, counts: list[Size]) -> list[Value]:
    for axis, m in enumerate(counts, x.rank - len(counts)):
        shape, n = x.with_size(axis, m), x.shape[axis]
        if m != 1:
            inside = g.reshape(_adaptive_windows(g, n, m), (n, m, *[1] * (x.rank - axis - 1)))
            x = g.where(inside, g.reshape(x, (*x.shape[:axis], n, 1, *x.shape[axis + 1 :])), -math.inf)
        x = g.reshape(g.reduce("MAXIMUM", x, [axis]), shape)
    return [x]


def along(g: Builder, x: Value, axis: int, matrix: Value) -> Value:
    """Multiply one axis by a matrix of (old size, new size)."""
    order = [*range(axis), x.rank - 1, *range(axis + 1, x.rank - 1), axis][: x.rank]
    order[-1] = axis
    return g.permute(matmul(g, g.permute(x, order), matrix), order)


def _adaptive_windows(g: Builder, n: Size, m: Size) -> Value:
    """Whether each of ``n`` elements is in each of ``m`` windows."""
    elements, windows = g.reshape(g.binary("MUL", g.arange(n), m), (n, 1)), g.binary("MUL", g.arange(m), n)
    reached = g.binary("GREATER", g.binary("ADD", elements, m), windows)
    return g.binary("MINIMUM", reached, g.binary("GREATER", g.binary("ADD", windows, n), elements))


def _pool(g: Builder, x: Value, spans: list[Span], kind: PoolType, counts_padding: bool = True) -> Value:
    shape = (*x.shape[: -len(spans)], *(span.count for span in spans))
    if len(spans) == 3:  # Planes first, then depth.
        planes = _pool(g, x, spans[1:], kind, counts_padding)
        area = spans[1].count * spans[2].count
        y = _pool(
            g, g.merge_axes(planes, x.rank - 2, x.rank), [spans[0], Span(1, 1, 0, area)], kind, counts_padding
        )
        return g.reshape(y, shape)
    x = g.with_rank(x, 4) if x.rank <= 4 else g.merge_axes(x, 1, x.rank - 2)
    p = Pool(type=kind, ceil_model=False)
    (p.kernel_y, p.stride_y, p.pad_y), (p.kernel_x, p.stride_x, p.pad_x) = spans[0][:3], spans[1][:3]
    if kind == PoolType.AVEPOOL:
        p.count_type = (
            AvgPoolCountType.INCLUDE_PADDING if counts_padding else AvgPoolCountType.EXCLUDE_PADDING
        )
    return g.reshape(g.image_op(OpType.Pooling, p, x, (*x.shape[:2], *shape[-2:])), shape)


def _pad(g: Builder, x: Value, amounts: list[tuple[Size, Size]], value: Any) -> Value:
    return pad(g, x, [(0, 0)] * (x.rank - len(amounts)) + amounts, value)


def _lowest(x: Value) -> Any:
    return -math.inf if x.is_float else torch.iinfo(x.dtype).min


def _windows(g: Builder, x: Value, spans: list[Span], ceil: bool, fill: Any) -> list[Value]:
    """For each place in a window, that element of every window."""
    sizes = x.shape[-len(spans) :]
    x = _pad(
        g, x, [(s.padding, s.padding + s.overhang(n) * ceil) for s, n in zip(spans, sizes, strict=True)], fill
    )
    taps = []
    for offsets in itertools.product(*(range(span.kernel) for span in spans)):
        tap = x
        for axis, (span, offset) in enumerate(zip(spans, offsets, strict=True), x.rank - len(spans)):
            tap = g.slice(tap, axis, offset * span.dilation, span.count, span.stride)
        taps.append(tap)
    return taps


def _largest(g: Builder, xs: list[Value]) -> Value:
    return xs[0] if len(xs) == 1 else g.binary("MAXIMUM", _largest(g, xs[::2]), _largest(g, xs[1::2]))
