"""Ways to write some of torch's ops for which Inductor makes faster code. Images are channels last.

A call of oneDNN costs about 50 microseconds before it computes anything, which is most of a small layer's
time. Large layers stay with it, because it applies the bias and the activation as it goes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engines.eager.forms import product_by_onednn, row_shares, suits_onednn
from ..support.tracing import stored
from . import winograd

Pair = Sequence[int]

LARGEST_WINDOW = 25
_SMALL, _IN_CACHE, _MOST_PRODUCTS = 100_000, 450_000, 30_000_000
"""Counts, found by timing the models of ``benchmarks.models``."""


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    transposed: bool,
    output_padding: Pair,
    groups: int,
) -> Any:
    planar = x.ndim == 4 and len(stride) == len(padding) == len(dilation) == 2
    if not planar or transposed or x.dtype != torch.float32:
        return NotImplemented
    outputs, _, rows, columns = weight.shape
    pixels, filters = x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
    count = pixels.shape[:3].numel() // (stride[0] * stride[1])
    plain_3x3 = (groups, rows, columns, *stride, *dilation) == (1, 3, 3, 1, 1, 1, 1)
    if groups == x.shape[1] == outputs > 1 and rows * columns <= LARGEST_WINDOW:
        # A weighted sum of shifted images, which fuses with the activation after it.
        windows = windows_of(pixels, (rows, columns), stride, padding, dilation)
        y = (windows * filters[..., 0].permute(1, 2, 0).contiguous()).sum((3, 4))
    elif plain_3x3 and (unit := winograd.best_unit(pixels, outputs)):
        y = winograd.convolve(pixels, weight, padding, unit)
    elif (rows, columns) == (1, 1) and max(stride) > 1 and not any(padding):
        kept = x[:, :, :: stride[0], :: stride[1]].contiguous(memory_format=torch.channels_last)
        return F.conv2d(kept, weight, bias, groups=groups)
    elif groups == 1 and _suits_a_product(count, weight):
        windows = windows_of(pixels, (rows, columns), stride, padding, dilation)
        y = product(stored(windows).flatten(3), filters.flatten(1).t().contiguous())
    else:
        return NotImplemented
    return (y if bias is None else y + bias).permute(0, 3, 1, 2)


def _suits_a_product(pixels: int, weight: Tensor) -> bool:
    """Whether the patches and the result stay in cache, so that the extra passes over them cost little."""
    outputs, channels, rows, columns = weight.shape
    if suits_onednn(pixels * weight.numel()):
        return False
    shared = row_shares(pixels, outputs) == torch.get_num_threads()
    if rows * columns > 1 and pixels * channels * rows * columns > _IN_CACHE:
        return False
    if pixels * weight.numel() > _MOST_PRODUCTS:
        return shared and pixels * outputs <= 2 * _SMALL and outputs < channels
    return pixels * outputs <= (_IN_CACHE if shared else _SMALL)


def product(patches: Tensor, matrix: Tensor) -> Tensor:
    shares = row_shares(patches.shape[:3].numel(), matrix.shape[1])
    rows = patches.reshape(shares, -1, matrix.shape[0])
    return torch.bmm(rows, matrix.expand(shares, -1, -1)).view(*patches.shape[:3], -1)


def windows_of(pixels: Tensor, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair) -> Tensor:
    """(N, H, W, C) as (N, output rows, output columns, *kernel, C)."""
    y = F.pad(pixels, (0, 0, padding[1], padding[1], padding[0], padding[0])) if any(padding) else pixels
    if pixels.numel() <= _SMALL and kernel[0] * kernel[1] > 1:
        y = stored(y)  # Then no tap has to ask whether it lies in the padding.
    for axis in range(2):
        y = y.unfold(1 + axis, (kernel[axis] - 1) * dilation[axis] + 1, stride[axis])[..., :: dilation[axis]]
    return y.permute(0, 1, 2, 4, 5, 3)


def matrix_product(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Any:
    """``x @ matrix`` by blocks of columns, which frozen weights are stored in.

    That is about as fast as MKL's own packing, with which Inductor would not cache the model.
    """
    if x.dtype != torch.float32:
        return NotImplemented
    depth, width = matrix.shape
    if suits_onednn(len(x) * depth * width):
        return product_by_onednn(x, matrix[None], bias)
    blocks = next((width // size for size in (96, 128, 64) if width % size == 0), 1) or 1
    columns = matrix.reshape(depth, blocks, width // blocks).transpose(0, 1).contiguous()
    y = torch.bmm(x.expand(blocks, -1, -1), columns).transpose(0, 1).flatten(1)
    return y if bias is None else y + bias


def affine(bias: Tensor, x: Tensor, matrix: Tensor, **factors: float) -> Any:
    if factors or x.dtype != torch.float32:
        return NotImplemented
    per_column = bias.shape == matrix.shape[1:]
    return matrix_product(x, matrix, bias) if per_column else matrix_product(x, matrix) + bias


def join(tensors: Sequence[Tensor], axis: int = 0) -> Any:
    """Inductor would write joined channels first, and then move them for the next convolution."""
    if axis not in (1, -3) or any(x.ndim != 4 for x in tensors):
        return NotImplemented
    return torch.cat([x.permute(0, 2, 3, 1) for x in tensors], 3).permute(0, 3, 1, 2)


def nearest(x: Tensor, size: Pair, *scales: float | None) -> Any:
    """Enlarging by whole factors as a broadcast. Inductor's own form works out an index for each value."""
    batch, channels, height, width = x.shape
    if any(scales) or size[0] % height or size[1] % width or channels < 8:
        return NotImplemented
    pixels = x.permute(0, 2, 3, 1)[:, :, None, :, None]
    pixels = pixels.expand(batch, height, size[0] // height, width, size[1] // width, channels)
    return pixels.reshape(batch, *size, channels).permute(0, 3, 1, 2)


FORMS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.addmm.default: affine,
    torch.ops.aten.cat.default: join,
    torch.ops.aten.mm.default: matrix_product,
    torch.ops.aten.convolution.default: convolution,
    torch.ops.aten.upsample_nearest2d.default: nearest,
}
