"""Pooling."""

import torch
from torch import Tensor, nn

from ...format.schema import OpType, Pool, Pool3D, PoolPadType, PoolType
from ...ops import pooling as ops
from ...ops.convolution import patches
from .. import probe, windows
from ..builder import Builder
from ..registry import lowers
from ..values import Value


@lowers(OpType.Pooling)
def pooling(b: Builder, p: Pool, x: Value) -> list[Value]:
    image = windows.as_image(b, x)
    if len(b.op.output_indexes) > 1:
        return [windows.like_input(b, y, x) for y in _with_indices(b, p, image)]
    return [windows.like_input(b, pool(b, p, image), x)]


@lowers(OpType.Pooling3D)
def pooling_3d(b: Builder, p: Pool3D, x: Value) -> Value:
    if p.is_global:  # ONNX's global pools become this op at every rank.
        return windows.like_input(b, _global(b, p.type, windows.as_image(b, x, max(x.rank - 2, 2))), x)
    axes = windows.pool_3d_axes(p)
    counts_padding = p.pad_type == PoolPadType.CAFFE
    module = ops.MaxPool(axes) if p.type == PoolType.MAXPOOL else ops.AvgPool(axes, counts_padding)
    return windows.like_input(
        b, b.layer(module, windows.as_image(b, x, 3), probe=windows.probe_pool(axes)), x
    )


def pool(b: Builder, p: Pool, image: Value) -> Value:
    """Pool a float (N, C, H, W)."""
    if p.is_global:
        return _global(b, p.type, image)
    axes = windows.pool_axes(p)
    module = ops.MaxPool(axes) if p.type == PoolType.MAXPOOL else ops.AvgPool(axes, windows.counts_padding(p))
    return b.layer(module, image, probe=windows.probe_pool(axes))


def _global(b: Builder, kind: PoolType, image: Value) -> Value:
    if kind == PoolType.AVEPOOL and image.rank == 4:
        return b.layer(nn.AdaptiveAvgPool2d(1), image, probe=_probe_global)
    function = torch.amax if kind == PoolType.MAXPOOL else torch.mean
    return b.call(function, image, list(range(2, image.rank)), True, probe=_probe_global)


def _with_indices(b: Builder, p: Pool, image: Value) -> tuple[Value, ...]:
    if p.type != PoolType.MAXPOOL:
        raise ValueError("only max pooling has a second output")
    if p.is_global:
        return b.call_many(ops.global_max_pool_with_indices, image)
    axes = windows.pool_axes(p)

    def shapes(x: Tensor) -> tuple[Tensor, Tensor]:
        values = windows.probe_pool(axes)(x)
        return values, probe.meta(values.shape, torch.int32)

    return b.layer(ops.MaxPool(axes, return_indices=True), image, probe=shapes, many=True)


def _probe_global(x: Tensor, *_: object) -> Tensor:
    return windows.probe_layer(x.shape[1], x.shape[1], lambda _, size: min(size, 1))(x)


@lowers(OpType.PoolGrad)
def pool_gradient(b: Builder, p: Pool, x: Value, pooled: Value, gradient: Value) -> Value:
    def shape(x: Tensor, pooled: Tensor, gradient: Tensor, *_: object) -> Tensor:
        if pooled.shape != gradient.shape or x.shape[:2] != pooled.shape[:2]:
            found = ", ".join(str(list(item.shape)) for item in (x, pooled, gradient))
            raise ValueError(f"expected a pooling's input, result and gradient, got shapes {found}")
        return probe.meta_like(x)

    images = [windows.as_image(b, item) for item in (x, pooled, gradient)]
    axes = None if p.is_global else windows.pool_axes(p)
    y = b.call(patches.pool_gradient, *images, axes, p.type == PoolType.MAXPOOL, probe=shape)
    return windows.like_input(b, y, x)
