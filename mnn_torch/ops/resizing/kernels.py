"""The resize itself. Per-axis tables define it; the other paths are faster ways to the same numbers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...support.sizes import fixed_float32
from ...support.substitutes import substituted
from ...support.tracing import (
    channels_innermost,
    exporting,
    exporting_onnx,
    fusing,
    holds,
    is_eager,
    is_static,
    known,
    stored,
)
from ..layout import Layout, from_nchw, to_nchw
from .coordinates import Coordinates, Mode, Step, scaled_size, source_positions, taps

# Steps of a power of two make every position exact, however the formula for it is arranged.
_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)
_REPEATING = (
    ("nearest", "asymmetric"),
    ("nearest", "tf_half_pixel"),
    ("nearest_round", "half_pixel"),
    ("nearest_round", "pytorch_half_pixel"),
)
_CENTRES = {"asymmetric": 0.0, "half_pixel": 0.5, "pytorch_half_pixel": 0.5}
_SMALL = 2**16  # Below this many output values, one native call beats two faster passes.
_KEPT_ROWS = 2**16  # Larger tables are not cached, which holds a bilinear entry to 2 MB.


def resample(
    x: Tensor,
    sizes: Sequence[int],
    scales: Sequence[Step],
    mode: Mode,
    coordinates: Coordinates,
) -> Tensor:
    """Resize the last ``len(sizes)`` axes of (N, C, ...), keeping the memory format."""
    if mode in ("bilinear", "bicubic") and not x.is_floating_point():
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
        y = _native(x, sizes, mode, coordinates)
        if y is not None:
            return y
    axes, innermost = list(range(first, x.ndim)), channels_innermost(x)
    if innermost:
        axes = [(0, x.ndim - 1, *range(1, x.ndim - 1))[axis] for axis in axes]
    y = from_nchw(x, "NHWC") if innermost else x
    if mode in ("bilinear", "bicubic") and x.dtype != torch.float64:
        y = y.float()
    if mode == "bilinear" and fusing() and innermost and axes == [1, 2] and known(x.shape[1] % 8 == 0):
        y = _bilinear_in_one_pass(y, sizes, scales, coordinates)
    else:
        for axis, m, k in list(zip(axes, sizes, scales, strict=True))[::-1]:
            y = _resample_axis(y, axis, m, k, mode, coordinates)
    return (to_nchw(y, "NHWC") if innermost else y).to(x.dtype)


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


def _native(x: Tensor, sizes: Sequence[int], mode: Mode, coordinates: Coordinates) -> Tensor | None:
    """The image from one built-in operator, where that gives the same values and is no slower."""
    pairs = list(zip(x.shape[2:], sizes, strict=True))
    if (mode, coordinates) in _REPEATING:
        exact = x.is_floating_point() and all(_exact_multiple(m, n) for n, m in pairs)
        return F.interpolate(x, list(sizes), mode="nearest") if exact else None
    if mode != "bilinear" or x.dtype == torch.float64:  # torch would compute float64 positions
        return None
    if exporting():
        if coordinates != "tf_half_pixel" and exporting_onnx():
            return _onnx_resize(x, sizes, coordinates)
    elif fusing():
        return None  # Inductor makes a far better kernel of the tables.
    elif _infers_on_cpu(x) and x.shape[0] * x.shape[1] * sizes[0] * sizes[1] >= _SMALL:
        return None
    centred = coordinates == "half_pixel" or (
        coordinates == "pytorch_half_pixel" and all(known(m > 1) for m in sizes)
    )
    if coordinates == "align_corners" or (
        centred and all(_exact_multiple(m, n) or _exact_multiple(n, m) for n, m in pairs)
    ):
        return F.interpolate(x, list(sizes), mode="bilinear", align_corners=not centred)
    return None


def _exact_multiple(large: int, small: int) -> bool:
    return any(known(large == small * factor) for factor in _EXACT_FACTORS)


def _onnx_resize(x: Tensor, sizes: Sequence[int], coordinates: Coordinates) -> Tensor:
    """ONNX's own Resize, which has these coordinate modes and which MNN's converter turns into one Interp."""
    shape = [*x.shape[:2], *sizes]
    wanted = torch.cat([torch.full((1,), size, dtype=torch.int64, device=x.device) for size in shape])
    attributes: dict[str, Any] = {"mode": "linear", "coordinate_transformation_mode": coordinates}
    return torch.onnx.ops.symbolic("Resize", (x, None, None, wanted), attributes, dtype=x.dtype, shape=shape)


def _bilinear_in_one_pass(
    x: Tensor, sizes: Sequence[int], scales: Sequence[Step], coordinates: Coordinates
) -> Tensor:
    """For Inductor and (N, H, W, C) with whole vectors of channels: four taps and no image in between."""
    (rows, row_weights), (columns, column_weights) = [
        taps(source_positions(n, m, k, coordinates, x.device), n, "bilinear")
        for n, m, k in zip(x.shape[1:3], sizes, scales, strict=True)
    ]
    down, across = torch.stack(row_weights).to(x.dtype), torch.stack(column_weights).to(x.dtype)
    terms = [
        x.index_select(1, rows[i]).index_select(2, columns[j]) * (down[i, :, None, None] * across[j, :, None])
        for i in range(2)
        for j in range(2)
    ]
    return terms[0] + terms[1] + terms[2] + terms[3]


def _bilinear_by_phase(x: Tensor, factor: int, coordinates: Coordinates) -> Tensor:
    """For Inductor and the innermost axis: the weights repeat, so shifted rows replace a gather per tap."""
    centre, phases = _CENTRES[coordinates], []
    for phase in range(factor):
        shift = (phase + centre) / factor - centre
        neighbours = [x[..., :1], x[..., :-1]] if shift < 0 else [x[..., 1:], x[..., -1:]]
        phases.append(x * (1 - abs(shift)) + torch.cat(neighbours, -1) * abs(shift))
    return torch.stack(phases, -1).flatten(-2)


def _infers_on_cpu(x: Tensor) -> bool:
    return is_eager(x) and x.is_cpu and not (x.requires_grad and torch.is_grad_enabled())


def _resample_axis(x: Tensor, axis: int, m: int, scale: Step, mode: Mode, coordinates: Coordinates) -> Tensor:
    n = x.shape[axis]
    if mode in ("bilinear", "bicubic") and not isinstance(scale, Tensor) and _infers_on_cpu(x):
        groups, row = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        if groups and row >= 4:  # A weighted sum of rows in one pass. It has no second derivative.
            tables = _kept_row_tables if groups * m <= _KEPT_ROWS else _row_tables
            indices, offsets, factors = tables(groups, n, m, scale, mode, coordinates)
            rows = x.contiguous().view(groups * n, row)
            y = F.embedding_bag(indices, rows, offsets, mode="sum", per_sample_weights=factors.to(x.dtype))
            return y.view(*x.shape[:axis], m, *x.shape[axis + 1 :])
    if fusing() and axis == x.ndim - 1 and mode == "bilinear" and scale is None and coordinates in _CENTRES:
        for factor in (2, 4, 8):
            if known(m == n * factor):
                return _bilinear_by_phase(x, factor, coordinates)
    positions, weights = taps(source_positions(n, m, scale, coordinates, x.device), n, mode)
    if not weights:
        return _select(x, axis, positions[0])
    if fusing() and axis < x.ndim - 2:  # Whole rows at a time, whatever the number of channels.
        y = _resample_axis(stored(x).flatten(axis + 1), axis, m, scale, mode, coordinates)
        return stored(y).unflatten(axis + 1, x.shape[axis + 1 :])
    if fusing():
        # Stacking makes Inductor store the tables instead of working them out again for each pixel.
        positions, weights = list(torch.stack(positions).unbind()), list(torch.stack(weights).unbind())
    weights = [weight.to(x.dtype).view(-1, *[1] * (x.ndim - 1 - axis)) for weight in weights]
    in_place = is_eager(x)
    y = _select(x, axis, positions[0])
    y = y.mul_(weights[0]) if in_place else y * weights[0]
    for index, weight in zip(positions[1:], weights[1:], strict=True):
        tap = _select(x, axis, index)
        y = y.addcmul_(tap, weight) if in_place else y + tap * weight
    return y


def _select(x: Tensor, axis: int, index: Tensor) -> Tensor:
    if axis == x.ndim - 1 and is_eager(x):  # index_select would copy these one value at a time
        return x.gather(axis, index.expand(*x.shape[:axis], -1))
    return x.index_select(axis, index)


def _row_tables(
    groups: int, n: int, m: int, scale: Step, mode: Mode, coordinates: Coordinates
) -> tuple[Tensor, Tensor, Tensor]:
    """``embedding_bag``'s indices, offsets and weights that turn each group of ``n`` rows into ``m``."""
    cpu = torch.device("cpu")
    positions, weights = taps(source_positions(n, m, scale, coordinates, cpu), n, mode)
    indices = (torch.arange(groups, device=cpu).view(-1, 1, 1) * n + torch.stack(positions, 1)).flatten()
    offsets = torch.arange(0, len(indices), len(positions), device=cpu)
    return indices, offsets, torch.stack(weights, 1).flatten().repeat(groups)


_kept_row_tables = functools.lru_cache(maxsize=32)(_row_tables)
