"""Normalisation layers."""

import math
import operator

import torch
from torch import Tensor, nn

from ...format.schema import DataFormat, LayerNorm, OpType
from ...ops import normalization as ops
from ...ops.reduction import positive_axis
from .. import probe
from ..builder import Builder
from ..registry import lowers
from ..values import Stored, Value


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


def _affine(p: LayerNorm) -> dict[str, Stored]:
    if len(p.beta) != len(p.gamma):
        raise ValueError(f"{len(p.gamma)} gains need as many biases, got {len(p.beta)}")
    return {"weight": Stored("gamma", p.gamma), "bias": Stored("beta", p.beta)}


def _probe_reshape_like(x: Tensor, other: Tensor) -> Tensor:
    return probe.meta_like(other)
