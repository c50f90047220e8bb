"""Operators on the sliding patches of (N, C, H, W). Each takes a pair of numbers per setting."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ..pooling import PoolAxis
from . import span

Pair = tuple[int, int]


def im2col(x: Tensor, kernel: Pair, stride: Pair, dilation: Pair, padding: Pair) -> Tensor:
    """Every patch as a column: (C * kH * kW, N * patches). See ``source/geometry/GeometryConv2D.cpp``.

    >>> import torch
    >>> im2col(torch.arange(3.0).view(1, 1, 1, 3), (1, 2), (1, 1), (1, 1), (0, 0)).tolist()
    [[0.0, 1.0], [1.0, 2.0]]
    """
    return F.unfold(x, kernel, dilation, padding, stride).transpose(0, 1).flatten(1)


def col2im(
    columns: Tensor, size: Pair, kernel: Pair, stride: Pair, dilation: Pair, before: Pair, after: Pair
) -> Tensor:
    """Sum the columns of (N, C * kH * kW, patches) into (N, C, *size). A matrix is a batch of one.

    >>> import torch
    >>> col2im(torch.ones(2, 2), (1, 3), (1, 2), (1, 1), (1, 1), (0, 0), (0, 0)).tolist()
    [[[[1.0, 2.0, 1.0]]]]
    """
    padded = size[0] + before[0] + after[0], size[1] + before[1] + after[1]
    image = F.fold(columns if columns.ndim == 3 else columns[None], padded, kernel, dilation, 0, stride)
    return F.pad(image, [-before[1], -after[1], -before[0], -after[0]])


def dilation2d(x: Tensor, weight: Tensor, stride: Pair, dilation: Pair) -> Tensor:
    """Grey-scale dilation: the largest of ``patch + weight``, for a ``weight`` of (C, kH, kW).

    See ``source/geometry/GeometryDilation2D.cpp``.

    >>> import torch
    >>> dilation2d(torch.tensor([[[[1.0, 5, 2]]]]), torch.tensor([[[0.0, 1]]]), (1, 1), (1, 1)).tolist()
    [[[[6.0, 5.0]]]]
    """
    channels, height, width = weight.shape
    rows = (x.shape[2] - span(height, dilation[0])) // stride[0] + 1
    columns = (x.shape[3] - span(width, dilation[1])) // stride[1] + 1
    patches = F.unfold(x, (height, width), dilation, 0, stride)
    patches = patches.reshape(x.shape[0], channels, height * width, rows, columns)
    return (patches + weight.reshape(channels, -1, 1, 1)).amax(2)


def filter_gradient(
    x: Tensor, gradient: Tensor, kernel: Pair, stride: Pair, dilation: Pair, padding: Pair, groups: int
) -> Tensor:
    """The gradient of a convolution's (out, in / groups, kH, kW) weight, from that of its result.

    See ``source/geometry/GeometryConv2DBackPropFilter.cpp``.
    """
    patches = F.unfold(x, kernel, dilation, padding, stride).unflatten(1, (groups, -1))
    products = gradient.flatten(2).unflatten(1, (groups, -1)) @ patches.transpose(2, 3)
    return products.sum(0).reshape(gradient.shape[1], -1, *kernel)


def pool_gradient(
    x: Tensor, pooled: Tensor, gradient: Tensor, axes: Sequence[Sequence] | None, maximum: bool
) -> Tensor:
    """The gradient of a pooling's input, from that of its result. ``axes`` is None for global pooling.

    Every element that equals its window's maximum gets the whole gradient, and an average always divides
    by the kernel's area. See ``source/geometry/GeometryPoolGrad.cpp``.
    """
    if axes is None:
        return gradient * (x >= pooled) if maximum else (gradient / (x.shape[2] * x.shape[3])).expand_as(x)
    rows, columns = (PoolAxis(*axis) for axis in axes)
    kernel, stride = (rows.kernel, columns.kernel), (rows.stride, columns.stride)
    top, left = rows.margins(x.shape[2])[0], columns.margins(x.shape[3])[0]
    bottom = (gradient.shape[2] - 1) * stride[0] + kernel[0] - x.shape[2] - top
    right = (gradient.shape[3] - 1) * stride[1] + kernel[1] - x.shape[3] - left
    area, gradient = kernel[0] * kernel[1], gradient.flatten(2)[:, :, None]
    if maximum:
        patches = F.unfold(F.pad(x, [left, right, top, bottom]), kernel, stride=stride)
        shares = gradient * (patches.unflatten(1, (-1, area)) >= pooled.flatten(2)[:, :, None])
    else:
        shares = (gradient / area).expand(-1, -1, area, -1)
    size = x.shape[2], x.shape[3]
    return col2im(shares.flatten(1, 2), size, kernel, stride, (1, 1), (top, left), (bottom, right))
