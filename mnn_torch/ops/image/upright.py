"""The fast path for the usual job: interleaved uint8 pixels, bilinear, a fixed matrix that scales and shifts.

A source row is one run of bytes, so a single table of byte offsets resamples it, picks and orders its
channels and lays them out. The results are bit for bit those of ``sampling.py``.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tracing import fusing
from .grid import cached_grid, is_real, lasting
from .matrices import FixedMatrix, Size, is_separable
from .rounding import ALMOST_HALF, round_half_up
from .sampling import blend, taps
from .settings import Settings

# Values that one thread converts at a time: enough to hide the cost of a call, few enough for the cache.
_BAND = 52_000
# Twice the worst rounding error of MNN's sum and of two interpolations together, on levels up to 255.
_DOUBT = 2.0**-12


class Tables(NamedTuple):
    """For h output rows of L values each. Axes of length 2 hold the nearer and the farther tap."""

    rows: Tensor  # (h, 2) source rows
    offsets: Tensor  # (2, L) bytes into a source row
    down: Tensor  # (h, 1) weights of the lower taps
    across: Tensor  # (L,) weights of the right-hand taps
    scaling: Tensor  # (2, L) mean and normal
    inside: Tensor | None = None  # (h, L)


def applies(x: Tensor, matrix: FixedMatrix, s: Settings) -> bool:
    if not is_separable(matrix) or s.smooth or s.filter != "bilinear":
        return False
    if x.dtype != torch.uint8 or x.device.type != "cpu" or (s.layout != "NHWC" and x.shape[1] != 1):
        return False
    return fusing() or (is_real(x) and not torch._C._are_functorch_transforms_active())


def resample(
    x: Tensor,
    matrix: FixedMatrix,
    s: Settings,
    picks: Sequence[int],
    scaling: Sequence[float],
    dtype: torch.dtype,
    planar: bool,
) -> Tensor:
    """The channels ``picks`` of (N, H, W, C), normalised: ``scaling`` lists the means, then the normals."""
    (height, width), count = s.size, len(picks)
    name, values = (matrix, ()) if isinstance(matrix, str) else ("", matrix)
    key = (name, values, tuple(x.shape[1:]), s.size, s.wrap == "zero", tuple(picks), tuple(scaling), planar)
    x = x.flatten(2)
    if fusing():
        out = _fused(x, Tables(*_tables_op(*key)), s.padding_value, count if planar else 1).to(dtype)
        return out if planar else out.view(x.shape[0], height, width, count)
    out = x.new_empty(
        x.shape[0], *((count, height, width) if planar else (height, width, count)), dtype=dtype
    )
    rows = out.transpose(1, 2) if planar else out.flatten(2).unsqueeze(2)
    _in_bands(x, _tables(*key), _estimate(*key), s.padding_value, rows)
    return out


@functools.lru_cache(maxsize=32)
def _tables(
    name: str,
    values: tuple[float, ...],
    shape: tuple[int, int, int],
    size: Size,
    clip: bool,
    picks: tuple[int, ...],
    scaling: tuple[float, ...],
    planar: bool,
) -> Tables:
    def spread(table: Tensor) -> Tensor:
        """(K, width, channels), or what broadcasts to it, as (K, L) in the output's order."""
        table = table.expand(-1, size[1], len(picks))
        return (table.mT if planar else table).flatten(1).contiguous()

    cpu = torch.device("cpu")
    with lasting():
        u, v, inside = cached_grid(name or values, shape[:2], size, cpu, clip, "single")
        (*columns, a), (*rows, b) = taps(u.flatten(), shape[1]), taps(v.flatten(), shape[0])
        return Tables(
            torch.stack(rows, 1),
            spread(torch.stack(columns).unsqueeze(2) * shape[2] + torch.tensor(picks, device=cpu)),
            b.unsqueeze(1),
            spread(a.view(1, -1, 1))[0],
            spread(torch.tensor(scaling, dtype=torch.float32, device=cpu).view(2, 1, -1)),
            None if inside is None else spread(inside[0].unsqueeze(2)),
        )


def _fused(x: Tensor, t: Tables, fill: int, planes: int) -> Tensor:
    """One expression, which the compiler turns into one loop over (N, planes, h, L / planes)."""
    offsets, scaling = t.offsets.view(2, planes, 1, -1), t.scaling.view(2, planes, 1, -1)
    # The tables are in bounds by construction, and checking them again costs a third of the time.
    read = torch.ops.aten._unsafe_index
    pixels = [read(x, [None, t.rows[:, i, None], offsets[j]]).float() for i in (0, 1) for j in (0, 1)]
    out = round_half_up(blend(pixels, t.across.view(planes, 1, -1), t.down, smooth=False))
    if t.inside is not None:
        out = torch.where(t.inside.unflatten(1, (planes, -1)).transpose(0, 1), out, fill)
    return (out - scaling[0]) * scaling[1]


class Estimate(NamedTuple):
    """Tables in which every value's taps lie at the same ``shifts`` from its first."""

    rows: np.ndarray  # (h, 1) bytes to the upper row
    offsets: np.ndarray  # (L,) bytes to the left tap
    shifts: list[int]  # left taps first; the right ones are absent where they weigh nothing
    down: Tensor
    across: Tensor
    doubt: float


@functools.lru_cache(maxsize=32)
def _estimate(*key: Any) -> Estimate:
    t, (height, width, channels) = _tables(*key), key[2]
    with lasting():
        # At the far edge, step back one pixel and give the second tap all the weight.
        low_edge = (t.rows[:, :1] == t.rows[:, 1:]) & (height > 1)
        right_edge = (t.offsets[0] == t.offsets[1]) & (width > 1) & t.across.any()
        down, across = t.down + low_edge, t.across + right_edge
        below = width * channels if height > 1 else 0
        shifts = [0, below, channels, below + channels] if across.any() else [0, below]
        rows, offsets = (t.rows[:, :1] - low_edge.long()) * below, t.offsets[0] - right_edge * channels
        exact = not (down * 256 % 1).any() and not (across * 256 % 1).any()  # Then no sum is rounded.
        return Estimate(rows.numpy(), offsets.numpy(), shifts, down, across, 0.0 if exact else _DOUBT)


def _in_bands(x: Tensor, t: Tables, e: Estimate, fill: int, out: Tensor) -> None:
    """``_fused`` a few rows at a time and in place: whole-image temporaries cost more than the arithmetic.

    Two quick interpolations stand in for MNN's sum. They round to the same level unless they come within
    ``doubt`` of a tie, and those few values are summed again in MNN's way.
    """
    height, length, count = t.rows.shape[0], t.offsets.shape[1], len(e.shifts)
    bands = -(-height * length // (_BAND * torch.get_num_threads()))
    band = -(-height // bands)
    # One allocation, which the allocator keeps between calls; it would hand several back to the system.
    sizes = [4 * count * band * length, count * band * length]
    floats, gathered = x.new_empty(sum(sizes)).split_with_sizes(sizes)
    places = floats[: 8 * band * length].view(torch.int64)  # Done with by the time the floats are written.
    sides = floats.view(torch.float32).view(-1, 2, band, length)
    left, right, planes = sides[0], sides[-1], gathered.view(count, -1).unbind()
    (estimate, level), (mean, normal) = left.unbind(), t.scaling.view(2, *out.shape[2:]).unbind()
    gathered, result = gathered.view(sides.shape), level.view(band, *out.shape[2:])
    grid, remainders, levels = places.numpy().reshape(band, length), estimate.numpy(), level.numpy()

    for index in range(x.shape[0]):
        flat, target, unsure = x[index].contiguous().view(-1), out[index], []
        sources = [flat[shift:] for shift in e.shifts]
        for start in range(0, height, band):
            start = min(start, height - band)  # The last band overlaps, so that all have one shape.
            rows = slice(start, start + band)
            np.add(e.rows[rows], e.offsets, out=grid)
            for source, plane in zip(sources, planes, strict=True):
                torch.gather(source, 0, places, out=plane)
            sides.copy_(gathered)
            if count == 4:
                left.lerp_(right, e.across)
            torch.floor(estimate.lerp_(level, e.down[rows]).add_(0.5 + e.doubt), out=level)
            if e.doubt:
                near_tie = np.subtract(remainders, levels, out=remainders) < 2 * e.doubt
                unsure.append(np.flatnonzero(near_tie) + start * length)
            if t.inside is not None:
                level.masked_fill_(~t.inside[rows], fill)
            if out.dtype == torch.uint8:
                target[rows] = result
            else:
                torch.mul(result.sub_(mean), normal, out=target[rows])
        if unsure:
            _settle(flat.numpy(), x.shape[2], t, np.concatenate(unsure), target)


def _settle(image: np.ndarray, stride: int, t: Tables, where: np.ndarray, target: Tensor) -> None:
    """``_fused`` for the values at flat positions ``where`` of (h, L). NumPy is quicker for so few."""
    if t.inside is not None:
        where = where[t.inside.numpy().take(where)]
    y, i = np.divmod(where, t.offsets.shape[1])
    places = t.rows.numpy().take(y, 0).T[:, None] * stride + t.offsets.numpy().take(i, 1)
    top_left, top_right, low_left, low_right = image.take(places).reshape(4, len(y)).astype(np.float32)
    a, b, (mean, normal) = t.across.numpy().take(i), t.down.numpy().take(y), t.scaling.numpy().take(i, 1)
    top = (1 - a) * (1 - b) * top_left + a * (1 - b) * top_right
    total = top + b * (1 - a.astype(np.float64)) * low_left + a * b * low_right
    values = (np.floor(total.astype(np.float32) + ALMOST_HALF) - mean) * normal
    target.put_(torch.from_numpy(where), torch.from_numpy(values).to(target.dtype))


@torch.library.custom_op("mnn_torch::image_tables", mutates_args=())
def _tables_op(
    name: str,
    values: list[float],
    shape: list[int],
    size: list[int],
    clip: bool,
    picks: list[int],
    scaling: list[float],
    planar: bool,
) -> list[Tensor]:
    tables = _tables(
        name, tuple(values), tuple(shape), tuple(size), clip, tuple(picks), tuple(scaling), planar
    )
    return [table.clone() for table in tables if table is not None]  # Compiled code reuses its operands.


@_tables_op.register_fake
def _(name: str, values: Any, shape: Any, size: Size, clip: bool, picks: list[int], *_: Any) -> list[Tensor]:
    height, length = size[0], size[1] * len(picks)
    floats = [(height, 1), (length,), (2, length)]
    tables = [torch.empty(shape, dtype=torch.int64, device="cpu") for shape in ((height, 2), (2, length))]
    tables += [torch.empty(shape, dtype=torch.float32, device="cpu") for shape in floats]
    return [*tables, torch.empty(height, length, dtype=torch.bool, device="cpu")] if clip else tables
