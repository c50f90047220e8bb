"""Matrix products. One with a stored matrix becomes a convolution, which MNN runs fastest."""

import math
from typing import Any

import torch

from ....format.schema import MatMul, OpType
from ..builder import Builder
from ..folding import Product, with_factor
from ..registry import aten, emits
from ..values import Unsupported, Value, broadcast_shape, constant, inverse
from .convolution import Window, convolve
from .elementwise import add


@emits(aten.linear.default)
def linear(g: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    y = matmul(g, x, g.permute(weight, range(weight.rank)[::-1]))
    return y if bias is None else add(g, y, bias)


@emits(aten.addmm.default)
def addmm(g: Builder, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    y = g.binary("MUL", matmul(g, a, b), alpha)
    return y if beta == 0 else add(g, y, bias, beta)


@emits(aten.matmul.default, aten.mm.default, aten.bmm.default)
def matmul(g: Builder, a: Value, b: Value) -> Value:
    if not a.is_float:  # MNN multiplies only floats.
        return g.cast(matmul(g, g.cast(a, torch.float32), g.cast(b, torch.float32)), a.dtype)
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), *rows, *columns)
    if a.shape[-1] == 0:
        return g.expand(g.value(0, a.dtype), shape)
    a, b = g.with_rank(a, max(a.rank, 2)), b if b.rank > 1 else g.reshape(b, (*b.shape, 1))
    # A convolution holds its own copy of the weights, so a matrix that many ops share stays a constant.
    if b.const is not None and math.prod(b.shape[:-2]) == 1 and b.const.data_ptr() not in g.job.reused:
        y = _as_convolution(g, a, constant(b.const.reshape(b.shape[-2:]).t()[:, :, None, None]))
        return g.reshape(y, shape)
    (a, flips_a), (b, flips_b) = _untransposed(g, a), _untransposed(g, b)
    # Where the columns are an image's channels, the transposed product has them first again.
    if turned := flips_b and b.source is not None and b.wire.is_packed and math.prod(b.wire.shape[2:]) != 1:
        a, flips_a, b, flips_b = b, False, a, not flips_a
    sizes = a.shape[-1 if flips_a else -2], b.shape[-2 if flips_b else -1]
    like = Value((*broadcast_shape(a.shape[:-2], b.shape[:-2]), *sizes), a.dtype)
    y = g.op(OpType.MatMul, MatMul(transpose_a=flips_a, transpose_b=flips_b), a, b, like=like)
    y.wire.step.note = Product(a, b)
    return g.reshape(g.permute(y, [*range(y.rank - 2), -1, -2]) if turned else y, shape)


@emits(aten._grouped_mm.default, "transformers.grouped_mm_fallback.default")
def grouped_matmul(
    g: Builder, rows: Value, weights: Value, ends: Value | None, bias: Any = None, dtype: Any = None
) -> Value:
    """Runs of rows, each times the matrix of its own expert. Every expert sees every row."""
    if (rows.rank, weights.rank) != (2, 3) or ends is None or bias is not None:
        raise Unsupported("other than of rows by a stack of matrices")
    (count, _, width), length = weights.shape, rows.shape[0]
    products = matmul(g, rows, g.merge_axes(g.permute(weights, (1, 0, 2)), 1, 3))
    places = g.reshape(g.arange(length), (length, 1))
    passed = g.cast(g.binary("GREATER_EQUAL", places, g.cast(ends, torch.int64)), torch.int64)
    expert = g.binary("MINIMUM", g.reduce("SUM", passed, [1]), count - 1)
    chosen = g.binary("ADD", g.binary("MUL", places, count), expert)
    return g.gather(g.reshape(products, (length * count, width)), 0, chosen)


def _as_convolution(g: Builder, x: Value, weight: Value) -> Value:
    x, weight = with_factor(g, x, weight)
    channels_last = (0, *range(2, x.rank), 1)
    if (x.order == channels_last and x.rank <= 4) or (x.rank == 3 and _splits_into_heads(g.node)):
        image = g.permute(x, inverse(channels_last))
        y = convolve(g, g.as_image(image), weight, None, Window())
        return g.permute(g.reshape(y, image.with_size(1, weight.shape[0])), channels_last)
    return convolve(g, g.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1], 1, 1)), weight, None, Window())


def _splits_into_heads(node: torch.fx.Node) -> bool:
    """Whether a layer gives attention its heads. With channels first, unpacking alone lays those out."""
    views = [x for x in node.users if x.target in (aten.view.default, aten._unsafe_view.default)]
    return len(views) == 1 and views[0].meta["val"].ndim == 4 and node.meta["val"].ndim == 3


def _untransposed(g: Builder, x: Value) -> tuple[Value, bool]:
    """``x``, or its transpose and True if that has its rows where the wire or the constant has them."""
    flipped = x.order[-1] < x.order[-2] if x.order else x.const is not None and x.const.stride(-2) == 1
    return (g.permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]), True) if flipped else (x, False)
