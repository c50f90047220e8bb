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

from ...support.internals import in_transform, index_unchecked
from ...support.tracing import fusing, known
from .pixels import blend, taps
from .points import cached_points, is_real, lasting
from .rounding import ALMOST_HALF, round_half_up
from .settings import Settings
from .transforms import FixedMatrix, Size, is_separable

# Values that one thread converts at a time: enough to hide the cost of a call, few enough for the cache.
_BAND = 52_000
_STRIP = 200_000  # Bytes of source rows at a time.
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
    return fusing() or (is_real(x) and not in_transform())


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
        whole = _hits_columns(matrix, key[2][1], width)
        out = _fused(x, Tables(*_tables_op(*key)), s.padding_value, count if planar else 1, whole).to(dtype)
        return out if planar else out.view(x.shape[0], height, width, count)
    shape = (count, height, width) if planar else (height, width, count)
    out = x.new_empty(x.shape[0], *shape, dtype=torch.float32)
    rows = out.numpy().swapaxes(1, 2) if planar else out.numpy().reshape(len(out), height, 1, width * count)
    _in_bands(x.contiguous().numpy(), _estimate(*key), s.padding_value, rows)
    return out.to(dtype)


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
        u, v, inside = cached_points(name or values, shape[:2], size, cpu, clip, "single")
        (*columns, a), (*rows, b) = taps(u.flatten(), shape[1]), taps(v.flatten(), shape[0])
        return Tables(
            torch.stack(rows, 1),
            spread(torch.stack(columns).unsqueeze(2) * shape[2] + torch.tensor(picks, device=cpu)),
            b.unsqueeze(1),
            spread(a.view(1, -1, 1))[0],
            spread(torch.tensor(scaling, dtype=torch.float32, device=cpu).view(2, 1, -1)),
            None if inside is None else spread(inside[0].unsqueeze(2)),
        )


def _hits_columns(matrix: FixedMatrix, source: int, width: int) -> bool:
    """Whether every sample lies on a source column, so that the right-hand taps weigh nothing."""
    if isinstance(matrix, str):
        return matrix == "identity" or (matrix == "stretch" and known(source % width == 0))
    return known(matrix[0] % 1 == 0) and known(matrix[2] % 1 == 0)


def _fused(x: Tensor, t: Tables, fill: int, planes: int, whole: bool) -> Tensor:
    """One expression, which the compiler turns into one loop over (N, planes, h, L / planes)."""
    offsets, scaling = t.offsets.view(2, planes, 1, -1), t.scaling.view(2, planes, 1, -1)
    # The tables are in bounds by construction, and checking them again costs a third of the time.
    pixels = [
        index_unchecked(x, [None, t.rows[:, i, None], offsets[j]]).float()
        for i in (0, 1)
        for j in (0, 0 if whole else 1)
    ]
    out = round_half_up(blend(pixels, t.across.view(planes, 1, -1), t.down, smooth=False))
    if t.inside is not None:
        out = torch.where(t.inside.unflatten(1, (planes, -1)).transpose(0, 1), out, fill)
    return (out - scaling[0]) * scaling[1]


class Estimate(NamedTuple):
    """The tables for the eager path. NumPy's calls cost a fraction of torch's."""

    tables: Tables
    arrays: Any  # the same as NumPy arrays
    offsets: np.ndarray  # (taps * L,) into a source row; the right-hand taps are absent if they weigh nothing
    doubt: float


@functools.lru_cache(maxsize=32)
def _estimate(*key: Any) -> Estimate:
    t = _tables(*key)
    arrays = Tables._make(None if table is None else table.numpy() for table in t)
    offsets = (t.offsets if t.across.any() else t.offsets[:1]).numpy().ravel()
    exact = not (t.down * 256 % 1).any() and not (t.across * 256 % 1).any()  # Then no sum is rounded.
    return Estimate(t, arrays, offsets, 0.0 if exact else _DOUBT)


def _in_bands(images: np.ndarray, e: Estimate, fill: int, out: np.ndarray) -> None:
    """``_fused`` a few rows at a time and in place: whole-image temporaries cost more than the arithmetic.

    Two quick interpolations stand in for MNN's sum. They round to the same level unless they come within
    ``doubt`` of a tie, and those few values are summed again in MNN's way.
    """
    t, height, length = e.arrays, len(e.arrays.rows), len(e.arrays.across)
    bands = -(-height * length // (_BAND * torch.get_num_threads()))
    band = -(-height // bands)
    sides = torch.empty(len(e.offsets) // length, 2, band, length, dtype=torch.float32, device="cpu")
    (left, *right), floats = sides.unbind(), sides.numpy()
    (upper, lower), (estimate, level) = left.unbind(), floats[0]
    (mean, normal), result = t.scaling.reshape(2, *out.shape[2:]), level.reshape(band, *out.shape[2:])

    for image, target in zip(images, out, strict=True):
        taps = _gather(image, t.rows.ravel(), e.offsets).reshape(height, 2, -1, length)
        taps, unsure = taps.transpose(2, 1, 0, 3), []
        for start in range(0, height, band):
            start = min(start, height - band)  # The last band overlaps, so that all have one shape.
            rows = slice(start, start + band)
            np.copyto(floats, taps[:, :, rows])
            if right:
                left.lerp_(right[0], e.tables.across)
            upper.lerp_(lower, e.tables.down[rows])
            np.floor(np.add(estimate, np.float32(0.5 + e.doubt), out=estimate), out=level)
            if e.doubt:
                near_tie = np.subtract(estimate, level, out=estimate) < 2 * e.doubt
                unsure.append(near_tie.ravel().nonzero()[0] + start * length)
            if t.inside is not None:
                level[~t.inside[rows]] = fill
            np.multiply(np.subtract(result, mean, out=result), normal, out=target[rows])
        if unsure:
            _settle(image, t, np.concatenate(unsure), target)


def _gather(image: np.ndarray, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """``image[rows][:, offsets]``. Memory gives whole rows faster than it gives bytes of them one by one."""
    step = min(max(_STRIP // image.shape[1], 1), len(rows))
    strip, taps = np.empty((step, image.shape[1]), np.uint8), np.empty((len(rows), len(offsets)), np.uint8)
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        image.take(part, 0, strip[: len(part)], "wrap").take(offsets, 1, taps[start : start + step], "wrap")
    return taps


def _settle(image: np.ndarray, t: Any, where: np.ndarray, target: np.ndarray) -> None:
    """``_fused`` for the values at flat positions ``where`` of (h, L)."""
    if t.inside is not None:
        where = where[t.inside.take(where)]
    y, i = np.divmod(where, len(t.across))
    places = t.rows.take(y, 0).T[:, None] * image.shape[1] + t.offsets.take(i, 1)
    top_left, top_right, low_left, low_right = image.take(places).reshape(4, len(y)).astype(np.float32)
    a, b, (mean, normal) = t.across.take(i), t.down.take(y), t.scaling.take(i, 1)
    top = (1 - a) * (1 - b) * top_left + a * (1 - b) * top_right
    total = top + b * (1 - a.astype(np.float64)) * low_left + a * b * low_right
    target.flat[where] = (np.floor(total.astype(np.float32) + ALMOST_HALF) - mean) * normal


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
