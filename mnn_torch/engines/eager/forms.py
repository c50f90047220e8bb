"""Quicker forms of common layers, for eager tensors on the CPU. Images stay channels last throughout."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.convolution import pad_same, same_padding, span
from ...ops.quantized.convolution import Int8Conv2d
from ...ops.quantized.rounding import fake_quantize

_LAST = torch.channels_last
_PLAIN = (nn.Parameter, Tensor)
_WIDE = 256
_WORTH_A_CALL = 5_000_000


def convolve(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """``layer(x)``."""
    if type(weight := layer.weight) not in _PLAIN:  # A subclass may implement nothing but the convolution.
        return layer.forward(x)
    if layer.kernel_size == layer.stride == (1, 1) and layer.padding == (0, 0) and layer.groups == 1:
        if not _suits_onednn(x.numel() * layer.out_channels):
            return _pointwise(x, weight, layer.bias)
    elif layer.out_channels >= _WIDE and layer.groups == 1 and _has_few_pixels(layer, x):
        return _by_patches(layer, x)
    x = x.contiguous(memory_format=_LAST)
    if layer.padding_mode != "zeros":
        return layer.forward(x)
    return F.conv2d(x, weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def convolve_same(layer: nn.Conv2d, x: Tensor, spans: Sequence[int], strides: Sequence[int]) -> Tensor:
    """``layer(pad_same(x, spans, strides))``, without the padded copy where both sides get the same."""
    (top, bottom), (left, right) = map(same_padding, x.shape[2:], spans, strides)
    if not (top == bottom >= 0 and left == right >= 0 and layer.padding == (0, 0)):
        return convolve(layer, pad_same(x, spans, strides))
    x = x.contiguous(memory_format=_LAST)
    return F.conv2d(x, layer.weight, layer.bias, layer.stride, (top, left), layer.dilation, layer.groups)


def convolve_int8(layer: Int8Conv2d, x: Tensor, *rounding: Any) -> Tensor:
    """``fake_quantize(layer(x), *rounding)``. That changes nothing if it is the layer's own rounding."""
    y, grid = layer.forward(x.contiguous(memory_format=_LAST)), layer.output_grid
    own = grid and (grid.scale, 0, grid.low - grid.zero, grid.high - grid.zero, "even")
    return y if rounding == own and y.dtype == torch.float32 else fake_quantize(y, *rounding)


def _pointwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 1x1 convolution as a matrix product, which spares oneDNN's set-up and its reordering of weights."""
    batch, channels, height, width = x.shape
    steps, outputs, pixels = x.stride(), weight.shape[0], height * width
    if torch.is_grad_enabled() or batch != 1 or (height != 1 and steps[2] != steps[3] * width):
        y = torch.mm(x.permute(0, 2, 3, 1).reshape(batch * pixels, channels), weight.flatten(1).t())
        return (y if bias is None else y.add_(bias)).view(batch, height, width, outputs).permute(0, 3, 1, 2)
    # The same in half as many views, which are most of the cost of a small layer.
    shares, filters = _row_shares(pixels, outputs), weight.stride()
    rows = x.as_strided(
        (shares, pixels // shares, channels), (pixels // shares * steps[3], steps[3], steps[1])
    )
    y = torch.bmm(rows, weight.as_strided((shares, weight.shape[1], outputs), (0, filters[1], filters[0])))
    y = y if bias is None else y.add_(bias)
    return y.as_strided((1, outputs, height, width), (pixels * outputs, 1, width * outputs, outputs))


def _row_shares(rows: int, outputs: int) -> int:
    """Into how many products to cut one. Each thread then keeps the pixels that are already in its cache."""
    threads = torch.get_num_threads()
    return threads if rows % threads == 0 and 8 * rows >= outputs * threads else 1


@functools.cache
def _mkl_is_narrow() -> bool:
    """On AMD's processors MKL, which is behind torch's matrix products, stops at AVX2. oneDNN does not."""
    cpu = torch.cpu.get_capabilities()
    return "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)


def _suits_onednn(products: int) -> bool:
    """Whether a matrix product of this many multiplications is quicker as a convolution."""
    return products > _WORTH_A_CALL and _mkl_is_narrow()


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
