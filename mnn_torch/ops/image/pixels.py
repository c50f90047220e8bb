"""Reading an image at the points of a grid. Only the pixels that are needed are read or converted."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...support.devices import has_float64
from ...support.gradients import clamp_inclusive, is_tracked, straight_through
from ...support.tracing import fusing, is_frozen
from .colour import Channels
from .errorless import two_product, two_sum
from .points import SamplePoints
from .rounding import round_half_up, without_nan, writes_onnx


def sample(
    x: Tensor, grid: SamplePoints, bilinear: bool, fill: float, smooth: bool, dtype: torch.dtype
) -> Tensor:
    """Levels of shape (N, C, h, w) in ``dtype``, from an (N, C, H, W) image with any strides."""
    u, v = grid.u, grid.v
    if bilinear:
        out = _bilinear(x, u, v, dtype, smooth)
    else:
        columns, rows = _index(round_half_up(u), x.shape[3]), _index(round_half_up(v), x.shape[2])
        out = _read(x, [rows], [columns])[0].to(dtype)
        if not smooth and is_tracked(u):
            # A step function has no slope to give the matrix, so it takes the bilinear one.
            out = out + straight_through(
                torch.zeros_like(out), _bilinear(x.detach(), u, v, dtype, smooth=True)
            )
    if not smooth and (bilinear or x.is_floating_point()):
        out = whole_levels(out, x)
    return out if grid.inside is None else torch.where(grid.inside.unsqueeze(1), out, fill)


def scaled_samples(x: Tensor, grid: SamplePoints, bilinear: bool, fill: int, channels: Channels) -> Tensor:
    """What the kernels for :func:`sample` compute: float32 levels, picked and normalised."""
    levels = sample(x, grid, bilinear, fill, False, torch.float32)
    planes = [(levels[:, pick] - mean) * normal for pick, mean, normal in zip(*channels, strict=True)]
    return torch.stack(planes, 1)


def whole_levels(levels: Tensor, source: Tensor) -> Tensor:
    """Rounded as MNN's bytes are. Only float pixels can lie outside their range."""
    levels = round_half_up(levels)
    return clamp_inclusive(levels, 0, 255) if source.is_floating_point() else levels


def _index(position: Tensor, length: int) -> Tensor:
    return without_nan(position.detach()).clamp(0, length - 1).long()


def taps(position: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels on either side of each position, and the weight of the second."""
    # That one is floor + 1 where MNN has ceil: the same value, and a slope at whole coordinates.
    position = clamp_inclusive(position, 0, length - 1)
    first = _index(position, length)
    return first, (first + 1).clamp(max=length - 1), position - first


def blend(pixels: Sequence[Tensor], a: Tensor, b: Tensor, smooth: bool) -> Tensor:
    """The level between four taps, given row by row. ``a`` and ``b`` are the fractions across and down."""
    operands = [*pixels, a, b]
    if smooth:
        return _interpolated(*operands)
    if not any([is_tracked(x) for x in operands]):  # noqa: C419
        return _as_mnn_sums(*operands)
    return straight_through(_as_mnn_sums(*[x.detach() for x in operands]), _interpolated(*operands))


def _interpolated(
    top_left: Tensor, top_right: Tensor, low_left: Tensor, low_right: Tensor, a: Tensor, b: Tensor
) -> Tensor:
    a, b = a.to(top_left.dtype), b.to(top_left.dtype)
    return top_left.lerp(top_right, a).lerp(low_left.lerp(low_right, a), b)


def _as_mnn_sums(
    top_left: Tensor, top_right: Tensor, low_left: Tensor, low_right: Tensor, a: Tensor, b: Tensor
) -> Tensor:
    narrow = (fusing() and not is_frozen()) or writes_onnx() or not has_float64(top_left)
    return mnn_sum(top_left, top_right, low_left, low_right, a, b, narrow=narrow)


def mnn_sum(*operands: Any, narrow: bool = False) -> Any:
    """Of four taps and two fractions, which are tensors or a kernel's vectors.

    One double literal in MNN's formula makes its last two sums float64, which settles near-ties.
    """
    top_left, top_right, low_left, low_right, a, b = operands
    top, last = (1 - a) * (1 - b) * top_left + a * (1 - b) * top_right, a * b * low_right
    if narrow:
        return _sum_without_float64(top, a, b, low_left, last)
    top, a, b, low_left, last = [x.to(torch.float64) for x in (top, a, b, low_left, last)]
    return (top + b * (1 - a) * low_left + last).to(torch.float32)


def _sum_without_float64(top: Tensor, a: Tensor, b: Tensor, pixel: Tensor, last: Tensor) -> Tensor:
    """``top + b * (1 - a) * pixel + last``, rounded once.

    MPS has no float64, MNN runs an ONNX graph's as float32, and Inductor makes slow vector code of it.
    """
    rest = 1 - a
    weight, weight_lost = two_product(b, rest)
    term, term_lost = two_product(weight, pixel)
    total, first_lost = two_sum(top, term)
    total, second_lost = two_sum(total, last)
    return total + (first_lost + second_lost + term_lost + (weight_lost + b * (1 - rest - a)) * pixel)


def _bilinear(x: Tensor, u: Tensor, v: Tensor, dtype: torch.dtype, smooth: bool) -> Tensor:
    (*columns, a), (*rows, b) = taps(u, x.shape[3]), taps(v, x.shape[2])
    return blend([tap.to(dtype) for tap in _read(x, rows, columns)], a.unsqueeze(1), b.unsqueeze(1), smooth)


def _read(x: Tensor, rows: list[Tensor], columns: list[Tensor]) -> list[Tensor]:
    """The (N, C, h, w) pixels at each pairing of row and column indices, row by row."""
    batch, channels, _, width = x.shape
    if rows[0].shape[2] == 1 and columns[0].shape[1] == 1 and rows[0].shape[0] == 1:
        if is_frozen():  # The native engine reads at two indices as quickly as at one, and copies no rows.
            return [x[:, :, row[0], column[0]] for row in rows for column in columns]
        strips = [_read_rows(x, row.flatten()) for row in rows]
        shape = (batch, channels, rows[0].shape[1], columns[0].shape[2])
        return [strip.gather(3, column.unsqueeze(1).expand(shape)) for strip in strips for column in columns]
    pixels = x.flatten(2)
    places = [row * width + column for row in rows for column in columns]
    return [
        pixels.gather(2, place.flatten(1).unsqueeze(1).expand(batch, channels, -1)).unflatten(
            2, place.shape[1:]
        )
        for place in places
    ]


def _read_rows(x: Tensor, rows: Tensor) -> Tensor:
    # index_select copies whole rows at once only along axis 1 of a contiguous tensor.
    if x.stride(1) == 1:
        return x.permute(0, 2, 3, 1).index_select(1, rows).permute(0, 3, 1, 2)
    return x.flatten(0, 1).index_select(1, rows).unflatten(0, x.shape[:2])
