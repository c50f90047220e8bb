"""The other ops whose integer kernels do more than round the float result."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...support.devices import divide
from ...support.gradients import straight_through
from ..channel_scale import Scale, scale
from ..pooling import PoolAxis
from ..resizing.coordinates import Coordinates, source_positions, taps
from .rounding import (
    Grid,
    quantize,
    reciprocal,
    round_through_,
    to_steps,
)

RangeMode = Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"]


def avg_pool(codes: Tensor, axes: Sequence[PoolAxis] | None, nearest: bool = False) -> Tensor:
    """The mean code of each window of (N, C, H, W), or of the whole plane. Padding does not count.

    MNN multiplies by a 24-bit reciprocal and rounds down, so the mean of nine equal codes is one less.
    ``nearest`` rounds halves up instead, as TFLite does. See ``source/backend/cpu/CPUPoolInt8.cpp``.

    >>> avg_pool(torch.full((1, 1, 3, 3), 5.0), None).item()
    4.0
    """
    x = codes.float()
    if axes is None:
        sums, counts = (item.sum((2, 3), keepdim=True) for item in (x, torch.ones_like(x[:1, :1])))
    else:
        sums, counts = _window_sums(x, axes), _window_sums(torch.ones_like(x[:1, :1]), axes).clamp(min=1)
    total, count = sums.detach().round().long(), counts.round().long()
    if nearest:
        mean = (2 * total + count) // (2 * count)
    else:
        # The product is taken in two parts, so that it also fits the int32 of an exported file.
        total, factor = total + 128 * count, torch.full_like(count, 2**24) // count
        mean = (total * (factor // 256) + total * (factor % 256) // 256) // 2**16 - 128
    return straight_through(mean.float(), sums / counts).to(codes.dtype)


def _window_sums(x: Tensor, axes: Sequence[PoolAxis]) -> Tensor:
    rows, columns = axes
    padded = F.pad(x, [*columns.margins(x.shape[3]), *rows.margins(x.shape[2])])
    means = F.avg_pool2d(padded, (rows.kernel, columns.kernel), (rows.stride, columns.stride))
    return means * (rows.kernel * columns.kernel)


class Int8AvgPool(nn.Module):
    """Module form of :func:`avg_pool`."""

    def __init__(self, axes: Sequence[PoolAxis] | None, nearest: bool = False) -> None:
        super().__init__()
        self.axes, self.nearest = axes, nearest

    def forward(self, codes: Tensor) -> Tensor:
        return avg_pool(codes, self.axes, self.nearest)


def bilinear(
    steps: Tensor, sizes: Sequence[int], scales: Sequence[float | None], coordinates: Coordinates
) -> Tensor:
    """Resize (N, C, H, W) with weights cut to 7 bits. See ``cpu/compute/ResizeFunction.cpp``."""
    y = steps.float()
    for axis in (3, 2):
        n = y.shape[axis]
        positions = source_positions(n, sizes[axis - 2], scales[axis - 2], coordinates, y.device)
        indices, weights = taps(positions, n, "bilinear")
        first, second = (
            y.index_select(axis, index) * ((weight * 128).floor() / 128).view(-1, *[1] * (3 - axis))
            for index, weight in zip(indices, weights, strict=True)
        )
        y = first + second
    return round_through_(y).to(steps.dtype)


def look_up(codes: Tensor, table: Tensor, smooth: Tensor, scale: float, zero: float) -> Tensor:
    """The real values of the 255 codes in ``table``, which starts at -127, differentiated as ``smooth``."""
    entries = table[(codes.detach().long() + 127).clamp(0, 254)]
    finite = torch.where(smooth.isfinite(), smooth, 0.0)
    return straight_through(((entries.float() - zero) * scale).to(smooth.dtype), finite)


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes that span the range of ``x``, then their scale and zero point. See ``CPUDynamicQuant.cpp``.

    >>> [item.tolist() for item in dynamic_quantize(torch.tensor([-55.0, 0.0, 200.0]))]
    [[-128.0, -73.0, 127.0], [1.0], [-73.0]]
    """
    values = x.detach().float().reshape(-1)
    low = values.amin(0, keepdim=True)
    span = values.amax(0, keepdim=True) - low
    span = torch.where(span == 0, low.abs().clamp(min=2**-14), span)
    zero = round_through_(-(low * 255) / span) - 128
    codes = quantize(x, (torch.full_like(span, 255) / span)[0], zero[0])
    return codes, divide(span, 255).to(x.dtype), zero.to(x.dtype)


def dequantize_range(
    codes: Tensor, low: Tensor, high: Tensor, mode: RangeMode, least: int, most: int
) -> Tensor:
    """TensorFlow's Dequantize: codes from ``least`` to ``most`` stand for ``low`` to ``high``."""
    x, low, high = codes.float(), low.float().reshape(-1)[0], high.float().reshape(-1)[0]
    step = divide(high - low, float(most - least))
    if mode == "SCALED":
        step = divide(high, float(most))
        y = x * (torch.maximum(divide(low, float(least)), step) if least else step)
    elif mode == "MIN_FIRST":
        rounded = round_through_(low / torch.where(step == 0, 1.0, step)) * step
        y = x * step + (torch.where(step == 0, low, rounded) - float(least) * step)
    else:
        y = (x - float(least)) * step + low
    return y.to(codes.dtype)


def softmax(codes: Tensor, factor: float, axis: int) -> Tensor:
    """TFLite's uint8 softmax, whose result is in 256ths."""
    return quantize(F.softmax(codes.float() * factor, axis), 256.0, 0.0, 0, 255).to(codes.dtype)


class Int8Scale(Scale):
    """:class:`Scale` between two grids, in 15-bit fixed point. See ``cpu/CPUScaleInt8.cpp``."""

    def __init__(self, *args: Any, input_grid: Grid, output_grid: Grid, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.input_grid, self.output_grid = input_grid, output_grid

    def forward(self, x: Tensor) -> Tensor:
        source, target = self.input_grid, self.output_grid
        unit = reciprocal(target.scale) * 2**15
        weight = round_through_(self.weight.float() * source.scale * unit)
        bias = None if self.bias is None else round_through_(self.bias.float() * unit)
        y = scale(to_steps(x, source.scale), weight, bias, layout=self.layout)
        y = round_through_(y / 2**15, "away", target.low - target.zero, target.high - target.zero)
        return (y * target.scale).to(x.dtype)
