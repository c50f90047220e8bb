"""Quicker ways to apply a resize's taps.

Resizing an axis is a linear map, so its gradient is the transposed map, and each is the other's derivative.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.resizing.coordinates import BLENDING, Axis
from ...support.devices import is_eager_on_cpu
from ...support.tracing import channels_innermost

_CPU = torch.device("cpu")
_SHORTEST_ROW = 4
_FEWEST_VALUES = 2**16  # Below this many in the output, one built-in call beats two faster passes.
_KEPT_ROWS = 2**16  # Larger tables are not cached, which holds a bilinear entry to 2 MB.


def beats_builtin(x: Tensor, sizes: Sequence[int]) -> bool:
    """Whether two bilinear passes over (N, C, H, W) are quicker than ``F.interpolate``."""
    return not _learns(x) and math.prod((*x.shape[:2], *sizes)) >= _FEWEST_VALUES


def in_one_pass(x: Tensor, axes: Sequence[Axis]) -> Tensor | None:
    """All axes of (N, C, ...) at once, where that makes a step of training quicker."""
    if not _learns(x) or not 1 <= len(axes) <= 3:
        return None
    if axes[0].mode not in BLENDING:
        alike = (mode for mode in ("nearest", "nearest-exact") if all(_picks_alike(a, mode) for a in axes))
        return F.interpolate(x, [a.outputs for a in axes], mode=mode) if (mode := next(alike, None)) else None
    if axes[0].mode != "bilinear" or len(axes) != 2 or not channels_innermost(x):
        return None
    from ..native.kernels import blend  # Inference should not wait for LLVM.

    return _Blend.apply(x, tuple(axes), False) if blend.fits(x, [a.outputs for a in axes]) else None


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axes: tuple[Axis, ...], transposed: bool) -> Tensor:
        from ..native.kernels import blend

        ctx.back = axes, not transposed
        return blend.blend(x, *(_kept_row_tables(1, axis, transposed) for axis in axes))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        axes, transposed = ctx.back
        if is_eager_on_cpu(gradient):
            return _Blend.apply(gradient, axes, transposed), None, None
        return apply_taps(apply_taps(gradient, 3, axes[1], transposed), 2, axes[0], transposed), None, None


@functools.lru_cache(maxsize=64)
def _picks_alike(axis: Axis, mode: str) -> bool:
    places = torch.arange(axis.inputs, dtype=torch.float32, device=_CPU).view(1, 1, -1)
    return torch.equal(
        F.interpolate(places, axis.outputs, mode=mode).flatten().long(), axis.taps(_CPU)[0][0].long()
    )


def apply_taps(x: Tensor, dim: int, axis: Axis, transposed: bool = False) -> Tensor:
    """Resize ``x`` along ``dim`` or, if ``transposed``, send a gradient back."""
    groups, row = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
    if row >= _SHORTEST_ROW and axis.mode not in BLENDING:
        return x.index_select(dim, _value_tables(axis, 1, x.dtype)[0][0])
    if _learns(x):
        return _Resize.apply(x, dim, axis, transposed)
    # A backward pass may be batched although its forward pass was not, and embedding_bag cannot be.
    if row >= _SHORTEST_ROW and is_eager_on_cpu(x):
        y = _by_rows(x.detach().contiguous().view(-1, row), groups, axis, transposed)
    else:
        y = _by_values(x.reshape(groups, -1), row, axis, transposed)
    return y.view(*x.shape[:dim], -1, *x.shape[dim + 1 :])


def _learns(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, axis: Axis, transposed: bool) -> Tensor:
        ctx.back = dim, axis, not transposed
        return apply_taps(x, dim, axis, transposed).detach()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return apply_taps(gradient, *ctx.back), None, None, None


def _by_rows(rows: Tensor, groups: int, axis: Axis, transposed: bool) -> Tensor:
    """Each output row is a weighted sum of a few input rows, which ``embedding_bag`` makes in one pass."""
    tables = _kept_row_tables if groups * max(axis.inputs, axis.outputs) <= _KEPT_ROWS else _row_tables
    indices, offsets, weights = tables(groups, axis, transposed)
    return F.embedding_bag(indices, rows, offsets, mode="sum", per_sample_weights=weights.to(rows.dtype))


def _row_tables(groups: int, axis: Axis, transposed: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For ``groups`` blocks of rows: each term's input row, where each sum's terms start, and weights."""
    indices, weights = (torch.stack(tables, 1).flatten() for tables in axis.taps(_CPU))
    inputs, outputs = axis.inputs, axis.outputs
    sums = torch.arange(outputs, device=_CPU).repeat_interleave(len(indices) // outputs)
    if transposed:
        order, inputs, outputs = indices.argsort(stable=True), outputs, inputs
        indices, sums, weights = sums[order], indices[order], weights[order]
    starts = torch.searchsorted(sums, torch.arange(outputs, device=_CPU))
    block = torch.arange(groups, device=_CPU)[:, None]
    return (
        (block * inputs + indices).flatten(),
        (block * len(sums) + starts).flatten(),
        weights.repeat(groups),
    )


_kept_row_tables = functools.lru_cache(maxsize=32)(_row_tables)


def _by_values(values: Tensor, row: int, axis: Axis, transposed: bool) -> Tensor:
    """For short rows, which ``index_select`` would copy one at a time. ``values`` is (groups, axis * row)."""
    indices, weights = _value_tables(axis, row, values.dtype)
    indices = [index.expand(len(values), -1) for index in indices]
    if transposed:
        y = values.new_zeros(len(values), axis.inputs * row)
        for i, index in enumerate(indices):
            y.scatter_add_(1, index, values * weights[i] if weights else values)
        return y
    y = values.gather(1, indices[0])
    for i, weight in enumerate(weights):
        y = y.addcmul_(values.gather(1, indices[i]), weight) if i else y.mul_(weight)
    return y


@functools.lru_cache(maxsize=32)
@torch.inference_mode(False)
def _value_tables(axis: Axis, row: int, dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
    """The taps for an axis and the row after it, seen as one axis."""
    (indices, weights), within = axis.taps(_CPU), torch.arange(row, device=_CPU)
    indices = [(index[:, None] * row + within).flatten() for index in indices]
    return indices, [weight.to(dtype).repeat_interleave(row) for weight in weights]
