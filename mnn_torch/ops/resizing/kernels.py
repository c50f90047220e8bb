"""The resize itself. It is defined one axis at a time, as a weighted sum of the taps in ``coordinates.py``.

``builtin.py`` and ``engines/operators/resizing.py`` hold quicker ways to the same numbers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...support.devices import is_eager_on_cpu
from ...support.sizes import fixed_float32
from ...support.substitutes import substituted, tuned
from ...support.tracing import channels_innermost, exporting_onnx, holds, is_eager, is_static
from ..layout import Layout, from_nchw, to_nchw
from . import builtin
from .coordinates import BLENDING, Axis, Coordinates, Mode, Step, scaled_size


def resample(
    x: Tensor,
    sizes: Sequence[int],
    scales: Sequence[Step],
    mode: Mode,
    coordinates: Coordinates,
) -> Tensor:
    """Resize the last ``len(sizes)`` axes of (N, C, ...), keeping the memory format."""
    if mode in BLENDING and not x.is_floating_point():
        raise TypeError(f"mode={mode!r} needs a floating-point input, got {x.dtype}")
    first = x.ndim - len(sizes)
    lengths = list(x.shape[first:])
    if any(holds(n < 1) for n in lengths) or any(holds(m < 1) for m in sizes):
        raise ValueError(f"a resize needs sizes of at least 1, got {lengths} to {list(sizes)}")
    if x.is_meta and is_eager(x) and not x.requires_grad:  # Torch's own meta kernels take a second to load.
        return x.new_empty(*x.shape[:first], *sizes)
    scales = [
        None if coordinates == "align_corners" or _implied(n, m, k) else k
        for n, m, k in zip(lengths, sizes, scales, strict=True)
    ]
    if (whole := substituted(resample, x, sizes, scales, mode, coordinates)) is not None:
        return whole
    if x.ndim == 4 and first == 2 and all(k is None for k in scales):
        operator = builtin.onnx_resize if exporting_onnx() else builtin.interpolate
        slower = mode in BLENDING and is_eager_on_cpu(x) and tuned("resizing").beats_builtin(x, sizes)
        if not slower and (y := operator(x, sizes, mode, coordinates)) is not None:
            return y
    axes = [Axis(n, m, k, mode, coordinates) for n, m, k in zip(lengths, sizes, scales, strict=True)]
    plain = first == 2 and all(_is_plain(x, axis) for axis in axes)
    if plain and (y := tuned("resizing").in_one_pass(x, axes)) is not None:
        return y
    return _by_axes(x.float() if mode in BLENDING and x.dtype != torch.float64 else x, axes).to(x.dtype)


def _is_plain(x: Tensor, axis: Axis) -> bool:
    return is_eager_on_cpu(x) and x.numel() > 0 and not isinstance(axis.scale, Tensor)


def _by_axes(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """The last axis goes first, as in MNN. The work is done in the order in which ``x`` is stored."""
    innermost = channels_innermost(x)
    dims = [0, x.ndim - 1, *range(1, x.ndim - 1)] if innermost else list(range(x.ndim))
    y = from_nchw(x, "NHWC") if innermost else x
    for dim, axis in zip(dims[::-1], axes[::-1], strict=False):
        y = (tuned("resizing").apply_taps if _is_plain(y, axis) else apply_taps)(y, dim, axis)
    return to_nchw(y, "NHWC") if innermost else y


def apply_taps(x: Tensor, dim: int, axis: Axis) -> Tensor:
    """Resize ``x`` along ``dim``."""
    indices, weights = axis.taps(x.device)
    terms = [x.index_select(dim, index) for index in indices]
    for i, weight in enumerate(weights):
        terms[i] = terms[i] * weight.to(x.dtype).view(-1, *[1] * (x.ndim - 1 - dim))
    return sum(terms[1:], terms[0])


def resample_any_axes(
    x: Tensor,
    sizes: Sequence[int | None],
    scales: Sequence[Step] | Tensor,
    mode: Mode,
    coordinates: Coordinates,
    layout: Layout,
) -> Tensor:
    """:func:`resample` with a size and a step for every axis in the tensor's own order, as files give them.

    A size of None is the scaled size, or the input's without a scale. The batch and the channels take part
    only from the first of them that changes.
    """
    order = (0, x.ndim - 1, *range(1, x.ndim - 1)) if layout == "NHWC" and x.ndim > 2 else range(x.ndim)
    steps: list[Any] = [scales[axis] for axis in order]
    wanted = []
    for axis, step in zip(order, steps, strict=True):
        size = sizes[axis]
        wanted.append(
            size if size is not None else x.shape[axis] if step is None else scaled_size(x.shape[axis], step)
        )
    x, first = to_nchw(x, layout), 0
    while first < min(2, x.ndim) and holds(x.shape[first] == wanted[first]):
        first += 1
    return from_nchw(resample(x, wanted[first:], steps[first:], mode, coordinates), layout)


def scaled_shape(x: Tensor, scales: Tensor) -> Tensor:
    """The int32 sizes of ``x`` after ``scales``, for scales that are only known as a tensor."""
    shape = torch.stack([scales.new_full((), size, dtype=torch.float32) for size in x.shape])
    return (shape * scales.float().reshape(-1)).int()


def _implied(n: int, m: int, scale: Step) -> bool:
    """Whether 1 / scale is n / m anyway."""
    if scale is None or isinstance(scale, (Tensor, tuple)):
        return False
    scale = fixed_float32(scale)
    return scale == int(scale) or (is_static(n) and is_static(m) and n * scale == m)
