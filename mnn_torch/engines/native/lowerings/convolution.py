"""Convolutions in any number of dimensions. Their results have the channels innermost."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import winograd
from ..kernels.product import Product
from ..kernels.reduction import Reduce
from ..plan import bounds
from ..plan.builder import Plan, constant, ending_in
from ..plan.expressions import Expr, load, result
from ..plan.views import Ints, View
from .reductions import along
from .registry import lowers, per_axis, require, require_float32

_MOST_PHASES = 64  # A transposed convolution has a kernel for each.
_FEW_CHANNELS = 4


@dataclass(frozen=True)
class Axis:
    """Where the windows lie along one axis."""

    count: int
    size: int
    stride: int
    dilation: int
    before: int

    def margins(self, length: int) -> tuple[int, int]:
        reach = (self.count - 1) * self.stride + (self.size - 1) * self.dilation + 1
        return self.before, max(reach - self.before - length, 0)


def padded(plan: Plan, x: View, axes: Sequence[Axis], value: float, order: Ints | None = None) -> View:
    """``x`` with room for the windows along its last axes."""
    first = x.ndim - len(axes)
    margins = [axis.margins(length) for axis, length in zip(axes, x.shape[first:], strict=True)]
    return plan.pad(x, [(0, 0)] * first + margins, value, order)


def windows(x: View, axes: Sequence[Axis]) -> View:
    """The last axes of a padded tensor count the windows, and as many new ones run through each."""
    for i, axis in enumerate(axes, x.ndim - len(axes)):
        x = x.windows(i, axis.count, axis.stride, axis.size, axis.dilation)
    return x


@lowers("convolution")
def convolution(plan: Plan, y: Tensor, x: View, weight: View, bias: View | None, *settings: Ints) -> View:
    require_float32(x, weight, bias)
    require(weight.is_constant and (bias is None or bias.is_constant))
    *geometry, transposed, _, groups = settings
    strides, paddings, dilations = (per_axis(values, x.ndim - 2) for values in geometry)
    axes = list(map(Axis, y.shape[2:], weight.shape[2:], strides, dilations, paddings))
    out = View.new(y.shape, order=ending_in(1, y.ndim))
    if x.shape[1] > _FEW_CHANNELS and (
        weight.shape[2:] != (1,) * len(axes) or x.size * 4 > plan.target.level1
    ):
        x = plan.with_neighbours(x, 1)
    filters, start = weight.tensor(), bias.tensor() if bias else None
    assert isinstance(groups, int)
    (_transposed if transposed else _forward)(plan, out, x, filters, start, axes, groups)
    return out


def _forward(
    plan: Plan, out: View, x: View, filters: Tensor, bias: Tensor | None, axes: list[Axis], groups: int
) -> None:
    # Sums of whole numbers are exact, which int8 models rely on and Winograd's method would undo.
    whole = all(torch.equal(part, part.round()) for part in (filters[0], filters))
    if whole and _in_bytes(plan, out, x, filters, bias, axes, groups):
        return
    unit = 1 if whole or groups > 1 else _winograd_unit(plan, out, x, axes)
    if unit == 1:
        return _direct(plan, out, padded(plan, x, axes, 0), filters, bias, axes, groups)
    tiles = [replace(axis, count=math.ceil(axis.count / unit) * unit) for axis in axes]
    image, out = padded(plan, plan.with_neighbours(x, 1), tiles, 0).move(1, -1), out.move(1, -1)
    epilogue = result() if bias is None else result() + along(constant(bias), 3, out.shape)
    plan.add(winograd.Winograd(out, epilogue, image, View.constant(filters), unit))


def _winograd_unit(plan: Plan, out: View, x: View, axes: list[Axis]) -> int:
    if len(axes) != 2 or any((axis.size, axis.stride, axis.dilation) != (3, 1, 1) for axis in axes):
        return 1
    shape = out.move(1, -1).shape
    return min(
        1, *winograd.POINTS, key=lambda n: winograd.cycles(plan.target, n, shape, x.shape[1], plan.threads)
    )


def _direct(
    plan: Plan, out: View, x: View, filters: Tensor, bias: Tensor | None, axes: list[Axis], groups: int
) -> None:
    """From a padded image. The steps' axes are the batch, the pixel, the group and the channel within it."""
    n = len(axes)
    out = out.split(1, groups).axes([0, *range(3, n + 3), 1, 2])
    patches = windows(x, axes).split(1, groups).axes([0, *range(3, n + 3), 1, 2, *range(n + 3, 2 * n + 3)])
    total = result(torch.int32 if filters.dtype == torch.int8 else torch.float32)
    start = None if bias is None else load(constant(bias.view(groups, -1)).expand(out.shape))
    epilogue = (total + start if start else total).to(torch.float32)
    if filters.shape[1] == 1 < groups:
        taps = constant(filters[:, 0].movedim(0, -1)).move(-1, 0).split(0, groups)
        shape = (*out.shape, *filters.shape[2:])
        term = load(patches.expand(shape)).to(torch.float32) * load(taps.expand(shape))
        return plan.add(Reduce(out, epilogue, term, "add"))
    matrix = View.constant(filters).split(0, groups).move(1, -1)
    plan.add(Product(out, epilogue, patches, matrix.expand([*patches.shape, out.shape[-1]])))


def _in_bytes(
    plan: Plan, out: View, x: View, filters: Tensor, bias: Tensor | None, axes: list[Axis], groups: int
) -> bool:
    """Plan a convolution of whole numbers on an image of bytes, if they fit and that is quicker."""
    known, channels = bounds.of_view(x), filters.shape[1]
    low, depthwise = min(known.low, 0), channels == 1 < groups
    bias = filters.new_zeros(len(filters)) if bias is None else bias
    largest = filters[0].numel() * 255 * 128 + float(bias.abs().max())
    if not (
        known.whole
        and max(known.high, 0) - low <= 255
        and torch.equal(bias, bias.round())
        and largest < 2**31
    ):
        return False
    if depthwise and (x.size * 4 <= plan.target.level2 // 2 or largest > 2**24):
        return False
    fits = torch.equal(filters, filters.clamp(-128, 127)) and (groups == 1 or channels % 4 == 0)
    if not fits or not (depthwise or plan.target.vnni):
        return False
    value: Expr = load(x).apply("not_nan") if known.nan else load(x)
    order = ending_in(1, x.ndim)
    codes = plan.map((value - low).to(torch.uint8), x.shape, order)
    bias = bias.double() + low * filters.flatten(1).sum(1, dtype=torch.float64)
    extra = 0 if depthwise else -channels % 4
    margins = [axis.margins(length) for axis, length in zip(axes, x.shape[2:], strict=True)]
    codes = plan.pad(codes, [(0, 0), (0, extra), *margins], int(-low), order)
    if not depthwise:
        filters = F.pad(filters, [*[0, 0] * len(axes), 0, extra]).to(torch.int8)
    _direct(plan, out, codes, filters, bias.float() if depthwise else bias.int(), axes, groups)
    return True


def _transposed(
    plan: Plan, out: View, x: View, filters: Tensor, bias: Tensor | None, axes: list[Axis], groups: int
) -> None:
    """Every ``stride``-th pixel meets the same taps, so each such phase is a plain convolution."""
    require(math.prod(axis.stride for axis in axes) <= _MOST_PHASES)
    filters = filters.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    phases = [[_phase(axis, first) for first in range(min(axis.stride, axis.count))] for axis in axes]
    margins = [
        [max([0, *(window.margins(length)[end] for taps, window in options if taps)]) for end in (0, 1)]
        for options, length in zip(phases, x.shape[2:], strict=True)
    ]
    image = plan.pad(x, [(0, 0), (0, 0), *((before, after) for before, after in margins)], 0)
    for choice in itertools.product(*map(enumerate, phases)):
        part, source, own = out, image, filters
        for i, (first, (taps, window)) in enumerate(choice):
            part = part.narrow(2 + i, first, window.count, axes[i].stride)
            source = source.narrow(2 + i, margins[i][0] - window.before, 1)
            own = own.index_select(2 + i, torch.tensor(taps, dtype=torch.int64, device="cpu"))
        if own.numel():
            source = View(image.buffer, source.shape, image.strides, source.offset)
            _direct(plan, part, source, own, bias, [window for _, (_, window) in choice], groups)
        else:
            plan.write(
                part, along(constant(own.new_zeros(len(own)) if bias is None else bias), 1, part.shape)
            )
    out.buffer.bounds = None


def _phase(axis: Axis, first: int) -> tuple[list[int], Axis]:
    """The taps that reach output ``first``, from the earliest input on, and where their windows lie."""
    taps = [
        k for k in reversed(range(axis.size)) if (first + axis.before - k * axis.dilation) % axis.stride == 0
    ]
    before = -(first + axis.before - taps[0] * axis.dilation) // axis.stride if taps else 0
    dilation = axis.dilation // math.gcd(axis.dilation, axis.stride)
    return taps, Axis(len(range(first, axis.count, axis.stride)), len(taps), 1, dilation, before)
