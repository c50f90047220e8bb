"""Max and average pooling with MNN's window placement."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..support.sizes import maximum
from ..support.tracing import holds, is_static

Rounding = Literal["floor", "ceil", "same"]


class PoolAxis(NamedTuple):
    """How windows are laid along one axis. See ``source/shape/ShapePool.cpp``."""

    kernel: int
    stride: int
    before: int = 0
    """The padding before the first element, unless ``rounding`` is "same"."""
    padding: int = 0
    """The padding on both sides together, which sets the number of windows."""
    rounding: Rounding = "floor"

    def windows(self, size: int) -> int:
        """How many windows there are. A kernel larger than the padded input gives one."""
        size = size + self.padding
        if self.rounding == "same":
            return (size + self.stride - 1) // self.stride
        if holds(size < self.kernel):
            return 1
        return (size - self.kernel + (self.stride - 1 if self.rounding == "ceil" else 0)) // self.stride + 1

    def margins(self, size: int) -> tuple[int, int]:
        """How far the windows reach before and after the input."""
        needed = (self.windows(size) - 1) * self.stride + self.kernel - size
        before = maximum(needed, 0) // 2 if self.rounding == "same" else self.before
        return before, needed - before


def max_pool(x: Tensor, axes: Sequence[PoolAxis]) -> Tensor:
    """The largest element of each window of (N, C, H, W) or (N, C, D, H, W).

    Padding repeats the edge, so even a window that misses the input has a value.
    See ``source/backend/cpu/CPUPool.hpp``.

    >>> max_pool(torch.arange(5.0).view(1, 1, 1, 5), [PoolAxis(1, 1), PoolAxis(2, 2, rounding="ceil")])
    tensor([[[[1., 3., 4.]]]])
    """
    pool = F.max_pool2d if len(axes) == 2 else F.max_pool3d
    kernel, stride = [axis.kernel for axis in axes], [axis.stride for axis in axes]
    if native := _torch_settings(x, axes):
        return pool(x, kernel, stride, native[0], ceil_mode=native[1])
    return pool(F.pad(x, _amounts(x, axes), "replicate"), kernel, stride)


def max_pool_with_indices(x: Tensor, axes: Sequence[PoolAxis]) -> tuple[Tensor, Tensor]:
    """:func:`max_pool` of (N, C, H, W), and the int32 position of each maximum in its H x W plane."""
    left, _, top, _ = amounts = _amounts(x, axes)
    padded = F.pad(x, amounts, "replicate")
    kernel, stride = [axis.kernel for axis in axes], [axis.stride for axis in axes]
    values, indices = F.max_pool2d(padded, kernel, stride, return_indices=True)
    row = indices // padded.shape[3]
    column = indices - row * padded.shape[3]
    height, width = x.shape[2:]
    return values, ((row - top).clamp(0, height - 1) * width + (column - left).clamp(0, width - 1)).int()


def global_max_pool_with_indices(x: Tensor) -> tuple[Tensor, Tensor]:
    """:func:`max_pool_with_indices` with one window over the whole plane."""
    values, indices = x.flatten(2).max(2)
    return values[..., None, None], indices[..., None, None].int()


def avg_pool(x: Tensor, axes: Sequence[PoolAxis], count_padding: bool = False) -> Tensor:
    """The mean of each window, or 0 for one that misses the input.

    With ``count_padding`` the divisor includes the leading padding, and as much again after the input.
    Padding in depth never counts.

    >>> avg_pool(torch.ones(1, 1, 1, 3), [PoolAxis(1, 1), PoolAxis(2, 2, 1, 2)], count_padding=True)
    tensor([[[[0.5000, 1.0000]]]])
    """
    kernel, stride = [axis.kernel for axis in axes], [axis.stride for axis in axes]
    if len(axes) == 3:
        # Planes and then depth, as MNN does it.
        planes = avg_pool(x.flatten(1, 2), axes[1:], count_padding).unflatten(1, x.shape[1:3])
        pooled = avg_pool(planes.flatten(3), [axes[0], PoolAxis(1, 1)])
        return pooled.unflatten(3, planes.shape[3:])
    if native := _torch_settings(x, axes):
        return F.avg_pool2d(x, kernel, stride, *native, count_include_pad=count_padding)
    rows, columns = (_shares(axes[i], x.shape[2 + i], count_padding, x.device) for i in range(2))
    return F.avg_pool2d(F.pad(x, _amounts(x, axes)), kernel, stride) * (rows[:, None] * columns).to(x.dtype)


class MaxPool(nn.Module):
    """Module form of :func:`max_pool` and :func:`max_pool_with_indices`."""

    def __init__(self, axes: Sequence[PoolAxis], return_indices: bool = False) -> None:
        super().__init__()
        self.axes, self.return_indices = tuple(axes), return_indices

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        return max_pool_with_indices(x, self.axes) if self.return_indices else max_pool(x, self.axes)

    def extra_repr(self) -> str:
        return _describe(self.axes) + (", return_indices=True" if self.return_indices else "")


class AvgPool(nn.Module):
    """Module form of :func:`avg_pool`."""

    def __init__(self, axes: Sequence[PoolAxis], count_padding: bool = False) -> None:
        super().__init__()
        self.axes, self.count_padding = tuple(axes), count_padding

    def forward(self, x: Tensor) -> Tensor:
        return avg_pool(x, self.axes, self.count_padding)

    def extra_repr(self) -> str:
        return f"{_describe(self.axes)}, count_padding={self.count_padding}"


def _describe(axes: Sequence[PoolAxis]) -> str:
    kernel, stride, before, padding, rounding = zip(*axes, strict=True)
    pads = tuple((first, both - first) for first, both in zip(before, padding, strict=True))
    return f"kernel={kernel}, stride={stride}, padding={pads}, rounding={rounding[0]!r}"


def _amounts(x: Tensor, axes: Sequence[PoolAxis]) -> list[int]:
    """The margins in the order of ``F.pad``."""
    return [amount for i in reversed(range(len(axes))) for amount in axes[i].margins(x.shape[2 + i])]


def _shares(axis: PoolAxis, size: int, count_padding: bool, device: torch.device) -> Tensor:
    """For each window, the kernel's size over the number of elements that count."""
    before = axis.margins(size)[0]
    counted = before if count_padding else 0
    starts = torch.arange(axis.windows(size), device=device) * axis.stride - before
    counts = (starts + axis.kernel).clamp(max=size + counted) - starts.clamp(min=-counted)
    return axis.kernel / counts.clamp(min=1).float()


def _torch_settings(x: Tensor, axes: Sequence[PoolAxis]) -> tuple[list[int], bool] | None:
    """The ``padding`` and ``ceil_mode`` with which torch lays the same windows, if there are any."""
    for ceil in (False, True):
        padding = [_torch_padding(axis, x.shape[2 + i], ceil) for i, axis in enumerate(axes)]
        if all(amount >= 0 for amount in padding):
            return padding, ceil
    return None


def _torch_padding(axis: PoolAxis, size: int, ceil: bool) -> int:
    """The padding with which torch lays the same windows on one axis, or -1."""
    kernel, stride, before, padding, rounding = axis
    if rounding == "same" and padding == 0 and stride == 1 and kernel % 2:
        return kernel // 2
    if rounding != "same" and padding == 2 * before and 0 <= padding <= kernel:
        # True of every size, which keeps an exported graph free of arithmetic on it.
        alike = stride == 1 or (
            rounding == "ceil" and before + stride <= kernel if ceil else rounding == "floor"
        )
        if alike and not holds(size + padding < kernel):
            return before
    if not is_static(size):
        return -1
    before, after = axis.margins(size)
    if not 0 <= 2 * before <= kernel or size + 2 * before < kernel or after >= kernel:
        return -1
    return before if (0 <= after - before < stride if ceil else 0 <= before - after < stride) else -1
