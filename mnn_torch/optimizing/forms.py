"""Ways to write some of torch's ops for which Inductor makes faster code. Images are channels last.

A call of oneDNN costs about 50 microseconds before it computes anything, and that is most of a small layer.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LARGEST_WINDOW = 25
E = lambda k, d: float(os.environ.get(k, d))
_SMALL_RESULT = E("PT", 100_000)
"""Up to this many values stay in cache, so a second pass for the bias and activation costs little."""


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    if (
        x.ndim != 4
        or transposed
        or x.dtype != torch.float32
        or not len(stride) == len(padding) == len(dilation) == 2
    ):
        return NotImplemented
    outputs, _, rows, columns = weight.shape
    pixels = x.permute(0, 2, 3, 1)
    if groups == x.shape[1] == outputs > 1 and rows * columns <= LARGEST_WINDOW and x.numel() <= E("DT", 1e9):
        y = _depthwise(pixels, weight, stride, padding, dilation)
    elif (rows, columns, *stride, groups) == (1,) * 5 and not any(padding) and _is_small(pixels, outputs):
        y = torch.mm(pixels.flatten(0, 2), weight.flatten(1).t()).unflatten(0, pixels.shape[:3])
    else:
        return NotImplemented
    return (y if bias is None else y + bias).permute(0, 3, 1, 2)


def _is_small(pixels: Tensor, outputs: int) -> bool:
    return pixels.shape[:3].numel() * outputs <= _SMALL_RESULT and pixels.shape[3] * outputs <= E("WT", 1e9)


def _depthwise(
    pixels: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """A weighted sum of shifted images, which fuses with the activation after it."""
    windows = F.pad(pixels, (0, 0, padding[1], padding[1], padding[0], padding[0]))
    if pixels.numel() <= E("MT", 100_000):
        windows = stored(windows)
    for axis in range(2):
        reach = (weight.shape[2 + axis] - 1) * dilation[axis] + 1
        windows = windows.unfold(1 + axis, reach, stride[axis])[..., :: dilation[axis]]
    return (windows.permute(0, 1, 2, 4, 5, 3) * weight[:, 0].permute(1, 2, 0).contiguous()).sum((3, 4))


def stored(x: Tensor) -> Tensor:
    """``x``, written out once instead of being worked out again for each of its readers."""
    from torch._inductor import inductor_prims

    x = x.contiguous()
    return inductor_prims.force_stride_order(x, x.stride())


def nearest(x: Tensor, size: Sequence[int], *scales: float | None) -> Any:
    """Enlarging by whole factors as a broadcast, where Inductor's own form computes an index for each value."""
    batch, channels, height, width = x.shape
    if any(scales) or size[0] % height or size[1] % width or channels < 8:
        return NotImplemented
    pixels = x.permute(0, 2, 3, 1)[:, :, None, :, None]
    pixels = pixels.expand(batch, height, size[0] // height, width, size[1] // width, channels)
    return pixels.reshape(batch, *size, channels).permute(0, 3, 1, 2)


FORMS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.convolution.default: convolution,
    torch.ops.aten.upsample_nearest2d.default: nearest,
}
