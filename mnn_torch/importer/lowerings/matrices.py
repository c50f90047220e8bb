"""Matrix products, fully connected layers, bands, diagonals and factorisations."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ...format.schema import BatchMatMulParam, Convolution2D, InnerProduct, MatMul, OpType
from ...format.weights import conv_weight
from ...ops import matrices as ops
from .. import probe
from ..blanks import blank
from ..builder import Builder
from ..registry import lowers
from ..values import Stored, Value
from ..windows import check_positive


@lowers(OpType.MatrixBandPart)
def band_part(b: Builder, p: object, x: Value, lower: Value, upper: Value) -> Value:
    return b.call(ops.band_part, x, lower, upper)


@lowers(OpType.EyeLike)
def eye_like(b: Builder, p: object, x: Value, offset: Value | None = None) -> Value:
    return b.call(ops.eye_like, x, offset or 0)


@lowers(OpType.Det)
def determinant(b: Builder, p: object, x: Value) -> Value:
    def shape(x: Tensor) -> Tensor:
        if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
            raise ValueError(f"expected square matrices, got {list(x.shape)}")
        return probe.meta(x.shape[:-2], x.dtype)

    return b.call(ops.determinant, x, probe=shape)


@lowers(OpType.Svd)
def svd(b: Builder, p: object, x: Value) -> tuple[Value, ...]:
    def shapes(x: Tensor) -> tuple[Tensor, ...]:
        if x.ndim != 2:
            raise ValueError(f"expected one matrix, got {list(x.shape)}")
        return tuple(probe.meta(shape, x.dtype) for shape in (x.shape[1:], x.shape, x.shape[1:] * 2))

    return b.call_many(ops.svd, x, probe=shapes)


@lowers(OpType.MatMul, OpType.BatchMatMul)
def matmul(b: Builder, p: MatMul | BatchMatMulParam, x: Value, y: Value, bias: Value | None = None) -> Value:
    flip_x, flip_y = (p.transpose_a, p.transpose_b) if isinstance(p, MatMul) else (p.adj_x, p.adj_y)
    operands = [b.as_weight(item) for item in (x, y, bias) if item is not None]
    return b.call(ops.matmul, *operands, transpose_a=flip_x, transpose_b=flip_y, probe=_probe_matmul)


@lowers(OpType.InnerProduct)
def inner_product(b: Builder, p: InnerProduct, x: Value) -> Value:
    check_positive(output_count=[p.output_count])
    rows = b.call(torch.flatten, x, 1) if x.rank != 2 else x
    weight = p.weight if len(p.weight) else conv_weight(Convolution2D(quan_parameter=p.quan_parameter))
    if not len(weight):
        bound = math.sqrt(3 / max(rows.meta.shape[1], 1))
        weight = b.random_weights([p.output_count * rows.meta.shape[1]], -bound, bound)
    if len(weight) % p.output_count or len(p.bias) not in (0, p.output_count):
        raise ValueError(
            f"{len(weight):,} weights and {len(p.bias)} biases do not fit {p.output_count} outputs"
        )
    weights = {"weight": Stored("weight", weight.reshape(p.output_count, -1))}
    return linear(b, rows, weights | {"bias": Stored("bias", p.bias)} if len(p.bias) else weights)


def linear(b: Builder, x: Value, weights: dict[str, Stored]) -> Value:
    """An ``nn.Linear`` with this ``weight`` and optional ``bias``."""
    outputs, features = weights["weight"].values.shape

    def shape(x: Tensor) -> Tensor:
        if x.shape[-1] != features:
            raise ValueError(f"its weights are for {features} input channels, got {x.shape[-1]}")
        if not x.is_floating_point():
            raise ValueError(f"expected a floating-point input, got {x.dtype}")
        return probe.meta([*x.shape[:-1], outputs], x.dtype)

    module = blank(nn.Linear, features, outputs, "bias" in weights)
    return b.layer(module, x, weights=weights, probe=shape)


def _probe_matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, *, transpose_a: bool, transpose_b: bool
) -> Tensor:
    left = list(a.shape[-2:][:: -1 if transpose_a else 1])
    right = list(b.shape[-2:][:: -1 if transpose_b else 1])
    if not left or not right or left[-1] != right[0] or a.dtype != b.dtype:
        raise ValueError(f"cannot multiply {a.dtype} {list(a.shape)} by {b.dtype} {list(b.shape)}")
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *left[:-1], *right[1:])
    return probe.meta(shape if bias is None else np.broadcast_shapes(shape, bias.shape), a.dtype)
