"""Quicker forms of common layers, for eager tensors on the CPU. Images stay channels last throughout."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .convolution import pad_same, same_padding, span

_LAST = torch.channels_last
_WIDE = 256


def convolve(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """``layer(x)``."""
    if layer.kernel_size == layer.stride == (1, 1) and layer.padding == (0, 0) and layer.groups == 1:
        return _pointwise(x, layer.weight, layer.bias)
    if layer.out_channels >= _WIDE and layer.groups == 1 and _has_few_pixels(layer, x):
        return _by_patches(layer, x)
    return layer.forward(x.contiguous(memory_format=_LAST))


def convolve_same(layer: nn.Conv2d, x: Tensor, spans: Sequence[int], strides: Sequence[int]) -> Tensor:
    """``layer(pad_same(x, spans, strides))``, without the padded copy where both sides get the same."""
    (top, bottom), (left, right) = map(same_padding, x.shape[2:], spans, strides)
    if not (top == bottom >= 0 and left == right >= 0 and layer.padding == (0, 0)):
        return convolve(layer, pad_same(x, spans, strides))
    x = x.contiguous(memory_format=_LAST)
    return F.conv2d(x, layer.weight, layer.bias, layer.stride, (top, left), layer.dilation, layer.groups)


def _pointwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 1x1 convolution as a matrix product, which spares oneDNN's set-up and its reordering of weights."""
    batch, channels, height, width = x.shape
    steps, outputs, pixels = x.stride(), weight.shape[0], height * width
    if torch.is_grad_enabled() or batch != 1 or (height != 1 and steps[2] != steps[3] * width):
        y = torch.mm(x.permute(0, 2, 3, 1).reshape(batch * pixels, channels), weight.flatten(1).t())
        return (y if bias is None else y.add_(bias)).view(batch, height, width, outputs).permute(0, 3, 1, 2)
    # The same in half as many views, which are most of the cost of a small layer.
    y = torch.mm(x.as_strided((pixels, channels), (steps[3], steps[1])), weight.flatten(1).t())
    y = y if bias is None else y.add_(bias)
    return y.as_strided((1, outputs, height, width), (pixels * outputs, 1, width * outputs, outputs))


def _has_few_pixels(layer: nn.Conv2d, x: Tensor) -> bool:
    pixels = x.shape[2] * x.shape[3] // (layer.stride[0] * layer.stride[1])
    plain = layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)
    return x.shape[0] == 1 and pixels <= layer.out_channels and plain and x.shape[1] == layer.in_channels


def _by_patches(layer: Any, x: Tensor) -> Tensor:
    """Where the weights outweigh the patches, copying the patches beats reordering the weights."""
    patches = F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride)[0]
    y = torch.mm(patches.t(), layer.weight.flatten(1).t())
    y = y if layer.bias is None else y.add_(layer.bias)
    reach = x.shape[2] + 2 * layer.padding[0] - span(layer.kernel_size[0], layer.dilation[0])
    return y.view(1, reach // layer.stride[0] + 1, -1, y.shape[1]).permute(0, 3, 1, 2)


def add_(x: Tensor, other: Tensor) -> Tensor:
    """``x + other``, in ``x`` if it fits there."""
    return x.add_(other) if x.shape == other.shape and x.dtype == other.dtype else x + other


def add_to_first_channels_(x: Tensor, other: Tensor, missing: int) -> Tensor:
    """``x + other``, once ``other`` has ``missing`` more channels of zeros. It may overwrite ``x``."""
    first = x[:, :-missing]
    if first.shape != other.shape or x.dtype != other.dtype:
        return x + F.pad(other, (0, 0, 0, 0, 0, missing))
    first.add_(other)
    return x


def shuffle_channels(x: Tensor, split: Sequence[int], merged: Sequence[int]) -> Tensor:
    """Reshape to (N, groups, ...), swap axes 1 and 2 and reshape again, which is often a channel shuffle."""
    groups = x.reshape(split)
    if (groups.shape[0], *groups.shape[3:]) == (x.shape[:1] + x.shape[2:]) and x.numel():
        return torch.channel_shuffle(x, groups.shape[1]).reshape(merged)
    return groups.transpose(1, 2).reshape(merged)
