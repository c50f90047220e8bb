"""Normalisation, and per-channel scales."""

import math
from typing import Any

import torch
from torch import Tensor

from .... import ops
from ....format.schema import LayerNorm, OpType, Scale
from ....ops.layout import Layout
from ..builder import Builder
from ..folding import scaled
from ..graph import to_array
from ..opaque import keeps
from ..registry import aten, emits, rewrites
from ..sizes import floor_divide
from ..values import Size, Value, is_fixed


@emits(aten._native_batch_norm_legit_no_training.default)
def batch_norm(
    g: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    var: Value,
    _: float,
    eps: float,
) -> list[Value]:
    scale = g.binary("REALDIV", weight or 1, g.unary("SQRT", g.binary("ADD", var, eps)))
    return [per_channel(g, x, scale, g.binary("SUB", bias or 0, g.binary("MUL", mean, scale)))]


@emits(aten.native_group_norm.default)
def group_norm(
    g: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    n: Size,
    c: Size,
    area: Size,
    groups: Size,
    eps: float,
) -> list[Value]:
    rows = g.reshape(x, (n, groups, floor_divide(c, groups) * area))
    return [per_channel(g, g.reshape(_normalized(g, rows, 1, None, None, eps), x.shape), weight, bias)]


@emits(aten.native_layer_norm.default)
def layer_norm(g: Builder, x: Value, shape: list[Size], weight: Any, bias: Any, eps: float) -> list[Value]:
    axes = range(x.rank - len(shape), x.rank)
    mean = g.reduce("MEAN", x, axes)
    variance = g.reduce("MEAN", g.unary("SQUARE", g.binary("SUB", x, mean)), axes)
    return [
        _normalized(g, x, len(shape), weight, bias, eps),
        mean,
        g.unary("RSQRT", g.binary("ADD", variance, eps)),
    ]


@rewrites(aten.instance_norm.default)
def instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, own_statistics: bool, *rest: Any
) -> Any:
    if not own_statistics or mean is not None:
        return ...
    return torch.group_norm(x, x.shape[1], weight, bias, rest[1])


@emits(aten.rms_norm.default)
def rms_norm(g: Builder, x: Value, shape: list[Size], weight: Value | None, eps: float | None) -> Value:
    return _normalized(g, x, len(shape), weight, None, torch.finfo(x.dtype).eps if eps is None else eps, True)


@keeps(ops.scale, lambda x, weight, bias, layout: ops.scale(x, weight, bias, layout=layout))
def scale(g: Builder, x: Value, weight: Value, bias: Value | None, layout: Layout) -> Value:
    x = g.channels_first(g.cast(x, g.out[0].dtype), layout)
    if weight.const is None or (bias is not None and bias.const is None) or not x.is_float:
        return g.in_layout(per_channel(g, x, weight, bias), layout)
    shift = torch.zeros_like(weight.const) if bias is None else bias.const
    table = Scale(weight.numel, to_array(weight.const.float()), to_array(shift.float()))  # type: ignore[union-attr]
    image = g.as_image(x)
    return g.in_layout(g.reshape(g.image_op(OpType.Scale, table, image, image.shape), x.shape), layout)


def per_channel(g: Builder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    """``x * weight + bias`` on axis 1."""
    weight, bias = (v and g.reshape(v, (*v.shape, *[1] * (x.rank - 2))) for v in (weight, bias))
    if (weight or bias) and all(v is None or v.const is not None for v in (weight, bias)) and x.const is None:
        image = Value(x.shape, x.dtype, g.packed(x)) if x.rank == 4 and not x.wire.is_packed else x
        if folded := scaled(g, image, *(v.const if v else None for v in (weight, bias))):
            return folded
    x = x if weight is None else g.binary("MUL", x, weight)
    return x if bias is None else g.binary("ADD", x, bias)


def _normalized(
    g: Builder, x: Value, count: int, weight: Value | None, bias: Value | None, eps: float, rms: bool = False
) -> Value:
    """A LayerNorm over the last ``count`` axes."""
    size = math.prod(x.shape[x.rank - count :])
    p = LayerNorm(axis=(-1,), epsilon=eps, use_rms_norm=rms)
    if (weight or bias) and is_fixed(size) and all(v is None or v.const is not None for v in (weight, bias)):
        p.gamma = to_array(weight.const if weight else torch.ones(size)).reshape(-1)  # type: ignore[arg-type]
        p.beta = to_array(bias.const if bias else torch.zeros(size)).reshape(-1)  # type: ignore[arg-type]
        weight = bias = None
    rows = g.merge_axes(x, x.rank - count, x.rank)
    rows = g.with_rank(rows, max(rows.rank, 2))
    y = g.reshape(g.op(OpType.LayerNorm, p, rows, like=rows), x.shape)
    y = y if weight is None else g.binary("MUL", y, weight)
    return y if bias is None else g.binary("ADD", y, bias)
