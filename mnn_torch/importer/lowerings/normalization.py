"""Normalisation layers."""

import math
import operator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...format.schema import LRN, BatchNorm, DataFormat, GroupNorm, LayerNorm, Normalize, OpType
from ...ops import normalization as ops
from ...ops.reduction import positive_axis
from .. import probe
from ..builder import Builder
from ..registry import lowers
from ..values import Stored, Value

_MAX_WINDOW = 255


@lowers(OpType.LayerNorm)
def layer_norm(b: Builder, p: LayerNorm, x: Value, residual: Value | None = None) -> Value | list[Value]:
    if b.op.default_dimention_format == DataFormat.NC4HW4:
        x = x.tagged("NC4HW4")
    if residual and len(b.op.output_indexes) == 2:
        total = b.map(operator.add, x, residual)
        return [total, _layer_norm(b, p, total)]
    return _layer_norm(b, p, x)


def _layer_norm(b: Builder, p: LayerNorm, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        raise ValueError(f"expected floats, got {x.dtype}")
    if x.layout == "NC4HW4" and p.group <= 1 and x.rank > 1 and math.prod(x.meta.shape[2:]) == 1:
        return _normalize_last(b, p, x, x.rank - 1)  # Tokens as (N, C, 1, 1).
    if p.axis and p.axis[-1] != -1 and p.axis[-1] != x.rank - 1:
        axes = [positive_axis(axis, x.rank) for axis in p.axis]
        last = list(range(-len(axes), 0))
        y = _normalize_last(b, p, b.call(torch.movedim, x, axes, last), len(axes))
        return b.call(torch.movedim, y, last, axes)
    if p.group <= 1:
        return _normalize_last(b, p, x, len(p.axis))
    if len(p.gamma) == x.meta.shape[1] != x.meta.shape[1:].numel() // p.group and not p.use_rms_norm:
        # One weight per channel, where MNN would read one per element of a group.
        module = nn.GroupNorm(p.group, len(p.gamma), p.epsilon, device="meta")
        return b.layer(module, x, weights=_affine(p), probe=probe.unchanged)
    y = _normalize_last(b, p, b.call(ops.merge_groups, x, p.group, rank=3), 1)
    return b.call(ops.reshape_like, y, x, probe=_probe_reshape_like)


def _normalize_last(b: Builder, p: LayerNorm, x: Value, count: int) -> Value:
    if count != 1:
        y = _normalize_last(b, p, b.call(ops.merge_last, x, count), 1)
        return b.call(ops.reshape_like, y, x, probe=_probe_reshape_like)
    if not len(p.gamma) or not len(p.beta):
        return b.call(ops.standardize, x, p.epsilon, p.use_rms_norm, probe=probe.unchanged)
    size, weights = len(p.gamma), _affine(p)
    module: nn.Module
    if not p.use_rms_norm:
        module = nn.LayerNorm(size, p.epsilon, device="meta")
    elif p.beta.any():
        module = ops.BiasedRMSNorm(size, p.epsilon, device="meta")
    else:
        module = nn.RMSNorm(size, p.epsilon, device="meta")
        del weights["bias"]

    def probe_size(x: Tensor) -> Tensor:
        if x.shape[-1] != size:
            raise ValueError(f"it has weights for {size} elements, but normalises {x.shape[-1]}")
        return probe.meta_like(x)

    return b.layer(module, x, weights=weights, probe=probe_size)


def _affine(p: LayerNorm | GroupNorm) -> dict[str, Stored]:
    if len(p.beta) != len(p.gamma):
        raise ValueError(f"{len(p.gamma)} gains need as many biases, got {len(p.beta)}")
    return {"weight": Stored("gamma", p.gamma), "bias": Stored("beta", p.beta)}


def _probe_reshape_like(x: Tensor, other: Tensor) -> Tensor:
    return probe.meta_like(other)


@lowers(OpType.GroupNorm)
def group_norm(b: Builder, p: GroupNorm, x: Value, shift: Value | None = None) -> Value:
    if p.group < 1:
        raise ValueError(f"it needs at least 1 group, got {p.group}")
    y = _channels_first(b, x)
    if shift:
        y = b.map(operator.add, y, b.call(ops.per_channel, shift, y))
    if len(p.gamma):
        module = nn.GroupNorm(p.group, len(p.gamma), p.epsilon, device="meta")
        y = b.layer(module, y, weights=_affine(p))
    else:
        y = b.call(torch.group_norm, y, p.group, None, None, p.epsilon)
    return b.to_layout(b.map(F.silu, y) if p.b_swish else y, x.layout)


@lowers(OpType.BatchNorm, OpType.InstanceNorm)
def batch_norm(b: Builder, p: BatchNorm, x: Value, *statistics: Value) -> Value:
    if len(statistics) not in (0, 2):
        raise ValueError(f"it takes 1 input, or 3 with a mean and a variance, got {1 + len(statistics)}")
    y = _channels_first(b, x)

    def stored(field: str, low: float, high: float) -> np.ndarray:
        values = getattr(p, field)
        if not len(p.slope_data) and p.channels == y.meta.shape[1]:
            return b.random_weights([p.channels], low, high)
        if len(values) != p.channels:
            raise ValueError(f"it declares {p.channels} channels, but {field} has {len(values)}")
        return values

    weight = b.parameter(Stored("slope_data", stored("slope_data", 0.9, 1.1)))
    bias = b.parameter(Stored("bias_data", stored("bias_data", -0.1, 0.1)))
    if statistics:
        mean, variance = (_channels_first(b, item) for item in statistics)
    else:
        mean, variance = b.constant(stored("mean_data", -0.1, 0.1)), b.constant(stored("var_data", 0.9, 1.1))
    y = b.call(ops.normalize_by, y, mean, variance, weight, bias, p.epsilon, rank=x.rank)
    return b.to_layout(y, x.layout)


@lowers(OpType.Normalize)
def normalize(b: Builder, p: Normalize, x: Value) -> Value:
    scale, axis = p.scale, -1 if x.layout == "NHWC" else 1
    if not len(scale):
        scale = b.random_weights([1 if p.channel_shared else x.meta.shape[axis]], 0.9, 1.1)
    size = len(scale)

    def probe_channels(x: Tensor) -> Tensor:
        if size not in (1, x.shape[axis]):
            raise ValueError(f"it has {size} scales, but its input has {x.shape[axis]} channels")
        return probe.meta_like(x)

    module = ops.L2Normalize(
        size, p.eps, across_spatial=bool(p.across_spatial), layout=x.layout, device="meta"
    )
    return b.layer(module, x, weights={"weight": Stored("scale", scale)}, probe=probe_channels)


@lowers(OpType.LRN)
def local_response_norm(b: Builder, p: LRN, x: Value) -> Value:
    if not 1 <= p.local_size <= _MAX_WINDOW:
        raise ValueError(f"its window must be 1 to {_MAX_WINDOW} wide, got {p.local_size}")
    if x.rank < 2 or (p.region_type and x.rank != 4):
        raise ValueError(f"it cannot normalise a tensor of rank {x.rank}")
    args = p.local_size, p.alpha, p.beta, p.bias, bool(p.region_type)
    return b.call(ops.local_response_norm, x, *args, probe=probe.unchanged)


@lowers(OpType.CosineSimilarity)
def cosine_similarity(b: Builder, p: object, x: Value, y: Value, axis: Value) -> Value:
    return b.call(ops.cosine_similarity, x, y, b.ints(axis)[0], rank=x.rank - 1).tagged("NCHW")


@lowers(OpType.SpatialProduct)
def spatial_product(b: Builder, p: object, x: Value, plane: Value) -> Value:
    return b.to_layout(b.call(ops.spatial_product, _channels_first(b, x), plane, rank=x.rank), x.layout)


def _channels_first(b: Builder, x: Value) -> Value:
    return b.to_layout(x, "NCHW")
