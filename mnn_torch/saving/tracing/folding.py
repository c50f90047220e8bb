"""Folding scales, shifts and activations into the op before them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from ...format.schema import BinaryOp, BinaryOpOperation, Convolution2D, LayerNorm, OpType, Scale
from .builder import Builder
from .graph import to_array
from .registry import aten
from .values import Size, Value, Wire, broadcast_shape, constant, inverse, is_fixed, without_repeats

_LONG = 256
"""Stands for a free size. The calls that take long are those that matter."""


class Product(NamedTuple):
    """The note on a MatMul."""

    left: Value
    right: Value


class Multiple(NamedTuple):
    """The note on a product with a number that a convolution after it can take over."""

    source: Wire
    factor: float


def scaled(g: Builder, x: Value, scale: Tensor | None, shift: Tensor | None) -> Value | None:
    """``x * scale + shift`` in the op that gives ``x``, or else in NC4HW4, if either can be."""
    if x.source is not None and isinstance(x.wire.step.op.main, LayerNorm):
        return _with_gains(g, x, scale, shift)
    if shift is None and scale is not None and (product := scaled_product(g, x, scale)):
        return product
    if x.source is None or not x.wire.is_packed or not x.is_float:
        return None
    a, b = (_per_channel(x, torch.tensor(own) if t is None else t) for t, own in ((scale, 1.0), (shift, 0.0)))
    if a is None or b is None:
        return None
    p = _open_convolution(x)
    if p is not None and len(p.weight) and not g.job.encodings.holds(p.weight):
        assert p.common is not None
        rows = p.common.input_count if x.wire.step.op.type == OpType.Deconvolution else 1
        weight = p.weight if scale is None else (p.weight.reshape(rows, len(a), -1) * a[:, None]).reshape(-1)
        return _again(g, x, replace(p, weight=weight, bias=p.bias * a + b))
    if (a == a[0]).all() and (b == b[0]).all() and (scale is None or shift is None):
        return None
    return g.in_place(OpType.Scale, Scale(channels=len(a), scale_data=a, bias_data=b), x)


def scaled_product(g: Builder, x: Value, scale: Tensor) -> Value | None:
    """A matrix product times one number, in the weights of a layer that gives an operand, as in attention."""
    if x.source is None or not isinstance(note := x.wire.step.note, Product) or not _is_own(x):
        return None
    for i, operand in enumerate(note if x.is_float and scale.numel() == 1 and scale.ndim <= x.rank else ()):
        is_layer = operand.source is not None and _open_convolution(operand) is not None
        if is_layer and (folded := scaled(g, operand, scale.reshape(()), None)):
            product = Product(folded, note.right) if i == 0 else Product(note.left, folded)
            y = _again(g, x, x.wire.step.op.main, [g.plain(item) for item in product])
            y.wire.step.note = product
            return y
    return None


def shifted_product(g: Builder, x: Value, shift: Value) -> Value | None:
    """A matrix product plus one row or one column, such as attention's mask, as a product with one more term.

    MNN adds a broadcast operand on one thread, and that takes longer than copying two thin matrices.
    """
    if x.source is None or not isinstance(note := x.wire.step.note, Product) or not _is_own(x):
        return None
    if g.unpermuted(x).shape != x.wire.shape or broadcast_shape(x.shape, shift.shape) != x.shape:
        return None
    shift = g.permute(g.with_rank(shift, x.rank), inverse(x.order or range(x.rank)))
    p, sizes = x.wire.step.op.main, x.wire.shape[-2:]
    axes = -2 if p.transpose_a else -1, -1 if p.transpose_b else -2
    if shift.shape[-2:].count(1) != 1 or not _is_thin(note.left.shape[axes[0]], *sizes):
        return None
    side = shift.shape[-2:].index(1) ^ 1  # The operand whose rows or columns the shift follows.
    batch = g.with_rank(note[side], x.rank).shape[:-2]
    if any(item.const is not None for item in note) or broadcast_shape(batch, shift.shape[:-2]) != batch:
        return None
    longer = []
    for i, (operand, axis) in enumerate(zip(note, axes, strict=True)):
        operand = g.with_rank(operand, x.rank)
        tail = (sizes[i], 1) if axis == -1 else (1, sizes[i])
        term = g.reshape(shift, (*shift.shape[:-2], *tail)) if i == side else g.value(1, x.dtype)
        term = g.expand(term, (*operand.shape[:-2], *tail))
        longer.append(g.plain(g.concat([operand, term], operand.axis(axis))))
    return _again(g, x, p, longer)


def _is_thin(terms: Size, rows: Size, columns: Size) -> bool:
    """Whether a product has more elements than its operands together."""
    rows, columns = (size if is_fixed(size) else _LONG for size in (rows, columns))
    return is_fixed(terms) and 0 < terms * (rows + columns) < rows * columns


def times(g: Builder, x: Value, factor: float) -> Value:
    """``x * factor``, which costs nothing if only convolutions read it."""
    y = g.binary("MUL", x, factor)
    if x.source is not None and y.wire.is_packed and y.wire.step.inputs[0] is x.wire:
        y.wire.step.note = Multiple(x.wire, factor)
    return y


def with_factor(g: Builder, x: Value, weight: Value) -> tuple[Value, Value]:
    """A convolution's input and weights, after those have taken over what :func:`times` did to the input."""
    note = x.wire.step.note if x.source else None
    if not isinstance(note, Multiple) or x.wire.grid is not None or weight.const is None:
        return x, weight
    if g.job.encodings.holds(to_array(weight.const).reshape(-1)):
        return x, weight
    return replace(x, source=note.source), constant(weight.const.float() * note.factor)


def as_rms_norm(g: Builder, x: Any) -> Value | None:
    """One op for the node ``x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps)``, as most models write it."""
    first, node = g.node.args[:2] if g.job.place.op == "mul" else (None, None)
    settings = []
    for target in (aten.rsqrt.default, aten.add.Tensor, aten.mean.dim, aten.pow.Tensor_Scalar):
        if not isinstance(node, fx.Node) or node.target is not target or node.kwargs:
            return None
        node, *rest = node.args
        settings += rest
    if (
        node is not first
        or settings[1:] != [[-1], True, 2]
        or not isinstance(settings[0], float)
        or x.rank < 2
    ):
        return None
    return g.op(OpType.LayerNorm, LayerNorm(axis=(-1,), epsilon=settings[0], use_rms_norm=True), x)


def activated(g: Builder, x: Value, low: Any, high: Any) -> Value | None:
    """A ReLU or a ReLU6 as part of the op that gives ``x``, if that can hold it."""
    if low != 0 or high not in (6, math.inf) or x.source is None or x.wire.shared or not x.is_float:
        return None
    if (p := _open_convolution(x)) is not None:
        assert p.common is not None
        return _again(g, x, replace(p, common=replace(p.common, relu=high != 6, relu6=high == 6)))
    step = x.wire.step
    is_sum = step.op.main == BinaryOp(op_type=BinaryOpOperation.ADD) and _is_own(x)
    if high == math.inf and is_sum and all(wire.shape == x.wire.shape for wire in step.inputs):
        return _again(g, x, replace(step.op.main, activation_type=1))
    return None


def _with_gains(g: Builder, x: Value, scale: Tensor | None, shift: Tensor | None) -> Value | None:
    p, size = x.wire.step.op.main, x.wire.shape[-1:]
    fits = all(
        t is None or (t.ndim <= x.rank and t.shape[-1:] == size == (t.numel(),)) for t in (scale, shift)
    )
    if not fits or not _is_own(x) or x.order or x.shape[-1:] != size:
        return None
    a, b = (
        to_array(torch.full(size, own) if t is None else t).reshape(-1)
        for t, own in ((scale, 1.0), (shift, 0.0))
    )
    return _again(
        g,
        x,
        replace(p, gamma=p.gamma * a, beta=p.beta * a + b) if len(p.gamma) else replace(p, gamma=a, beta=b),
    )


def _per_channel(x: Value, data: Tensor) -> np.ndarray | None:
    """A constant as one finite number for each channel of the wire that holds ``x``."""
    outer, channels = x.wire.shape[:2]
    if data.ndim > x.rank or not isinstance(channels, int) or not data.isfinite().all():
        return None
    data = data.reshape((1,) * (x.rank - data.ndim) + data.shape)
    if any(size not in (1, own) for size, own in zip(data.shape, x.shape, strict=True)):
        return None
    data = without_repeats(data)
    if data.numel() > 1:
        axis = max(range(x.rank), key=data.size)
        order = x.order or range(x.rank)
        before = math.prod(size for size, place in zip(x.shape, order, strict=True) if place < order[axis])
        if not data.numel() == data.shape[axis] == channels or before != outer:
            return None
    return to_array(data.float().flatten().expand(channels))


def _is_own(x: Value) -> bool:
    """Whether the op that gives ``x`` was written by an emitter, and nothing else reads its result."""
    return not x.wire.shared and x.wire.grid is None and not x.wire.step.op.name


def _open_convolution(x: Value) -> Convolution2D | None:
    p = x.wire.step.op.main
    if not isinstance(p, Convolution2D) or not _is_own(x) or len(x.wire.step.inputs) > 1:
        return None
    return None if p.common is None or p.common.relu or p.common.relu6 else p


def _again(g: Builder, x: Value, table: Any, inputs: Sequence[Wire] = ()) -> Value:
    """The op that gives ``x`` with other settings. The first one is dropped if nothing else needs it."""
    wire = x.wire
    step = g.step(
        replace(wire.step.op, main=table), inputs or wire.step.inputs, [(wire.shape, wire.dtype, wire.layout)]
    )
    step.place = wire.step.place
    return replace(x, source=step.outputs[0])
