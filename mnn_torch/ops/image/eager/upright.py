"""Interleaved uint8 pixels under a fixed matrix that only scales and shifts.

A source row is one run of bytes, so a single table of byte offsets resamples it, picks and orders its
channels and lays them out. The work is mostly NumPy's, whose calls cost a fraction of torch's.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..pixels import blend, taps
from ..points import separable_points
from ..rounding import round_half_up
from ..settings import Settings
from ..transforms import FixedMatrix, Size, matrix_tensor
from .levels import DOUBT, Channels, scratch

# Values that one thread converts at a time: enough to hide the cost of a call, few enough for the cache.
_BAND = 52_000
_STRIP = 200_000  # Bytes of source rows at a time.


class Tables(NamedTuple):
    """For the box of h output rows, of L values each, that is not padding.

    The output is seen as (rows, planes, values of a plane's row). Axes of length 2 hold the two taps.
    """

    box: tuple[slice, ...]
    padding: Sequence[tuple[slice, ...]]
    rows: np.ndarray  # (h, 2) source rows
    offsets: np.ndarray  # (2, L) bytes into a source row
    down: np.ndarray  # (h, 1) weights of the lower taps
    across: np.ndarray  # (L,) weights of the right-hand taps
    scaling: np.ndarray  # (2, planes, values) mean and normal, for whole rows of the output
    sides: int  # 1 if the right-hand taps weigh nothing, else 2
    doubt: float


def resample(x: Tensor, matrix: FixedMatrix, s: Settings, channels: Channels, planar: bool) -> Tensor:
    """``x`` is (N, H, W, C)."""
    (height, width), count = s.size, len(channels.picks)
    t = _tables(matrix, tuple(x.shape[1:]), s.size, s.wrap == "zero", channels, planar)
    shape = (count, height, width) if planar else (height, width, count)
    out = x.new_empty(len(x), *shape, dtype=torch.float32)
    targets = out.numpy().swapaxes(1, 2) if planar else out.numpy().reshape(len(x), height, 1, width * count)
    if len(t.rows) and len(t.across):
        _in_bands(x.flatten(2).contiguous().numpy(), t, targets[:, *t.box])
    for rows, planes, values in t.padding:
        mean, normal = t.scaling[..., values]
        targets[:, rows, planes, values] = (s.padding_value - mean) * normal
    return out


@functools.lru_cache(maxsize=32)
@torch.inference_mode()  # The cheapest for small ops. Only arrays are kept.
def _tables(
    matrix: FixedMatrix, shape: tuple[int, int, int], size: Size, clip: bool, channels: Channels, planar: bool
) -> Tables:
    def spread(table: np.ndarray) -> np.ndarray:
        """(K, columns, channels) as (K, planes, values)."""
        return table.swapaxes(1, 2).copy() if planar else table.reshape(len(table), 1, -1)

    m = matrix_tensor(matrix, shape[:2], size, torch.device("cpu"))
    u, v, columns_inside, rows_inside = separable_points(m, shape[:2], size, clip)
    count, every = len(channels.picks), slice(None)
    stride, rows, columns, padding = 1 if planar else count, slice(0, size[0]), slice(0, size[1]), []
    if rows_inside is not None and columns_inside is not None:
        (rows, above), (columns, beside) = _stretches(rows_inside.numpy()), _stretches(columns_inside.numpy())
        padding += [(gap, every, every) for gap in above]
        padding += [(every, every, slice(gap.start * stride, gap.stop * stride)) for gap in beside]
    left, right, a = (x.numpy()[columns] for x in taps(u, shape[1]))
    upper, lower, b = (x.numpy()[rows] for x in taps(v, shape[0]))
    scaling = np.array([channels.mean, channels.normal], np.float32)
    exact = not (a * 256 % 1).any() and not (b * 256 % 1).any()  # Then no sum is rounded.
    return Tables(
        (rows, every, slice(columns.start * stride, columns.stop * stride)),
        padding,
        np.array([upper, lower]).T.copy(),
        spread(np.array([left, right])[..., None] * shape[2] + channels.picks).reshape(2, -1),
        b[:, None],
        spread(a[None, :, None].repeat(count, 2)).ravel(),
        spread(scaling[:, None].repeat(size[1], 1)),
        2 if a.any() else 1,
        0.0 if exact else DOUBT,
    )


def _stretches(inside: np.ndarray) -> tuple[slice, list[slice]]:
    """The span from the first true entry to the last, and each stretch of false ones."""
    framed = np.concatenate([[False], inside, [False]])
    edges = [0, *(framed[1:] != framed[:-1]).nonzero()[0].tolist(), len(inside)]
    gaps = [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]
    return slice(edges[1], max(edges[-2], edges[1])), gaps


def _in_bands(images: np.ndarray, t: Tables, targets: np.ndarray) -> None:
    height, length = len(t.rows), len(t.across)
    # Picking a value out of a row costs as much as blending a few in place.
    rows_first = images.shape[2] <= 2 * t.sides * length
    count = -(-height * length // (_BAND * torch.get_num_threads()))
    size = -(-height // count)
    # The last band overlaps, so that all have one shape.
    bands = [slice(start, start + size) for start in (*range(0, height - size, size), height - size)]
    level, (mean, normal) = scratch("levels", (size, length)), t.scaling[..., t.box[2]]
    result = level.reshape(size, *targets.shape[2:])

    for image, target in zip(images, targets, strict=True):
        estimates, unsure = (_down_then_across if rows_first else _across_then_down)(image, t, bands), []
        for rows, estimate in zip(bands, estimates, strict=True):
            np.floor(np.add(estimate, np.float32(0.5 + t.doubt), out=estimate), out=level)
            if t.doubt:
                near_tie = np.subtract(estimate, level, out=estimate) < 2 * t.doubt
                unsure.append(near_tie.ravel().nonzero()[0] + rows.start * length)
            np.multiply(np.subtract(result, mean, out=result), normal, out=target[rows])
        if unsure:
            y, i = np.divmod(where := np.concatenate(unsure), length)
            target.flat[where] = (_settled(image, t, y, i) - mean.take(i)) * normal.take(i)


def _across_then_down(image: np.ndarray, t: Tables, bands: list[slice]) -> Iterator[np.ndarray]:
    """Each band's levels before rounding, from the four taps of every value."""
    length, across = len(t.across), torch.from_numpy(t.across)
    pixels = _gather(image, t.rows.ravel(), t.offsets[: t.sides].ravel())
    pixels = pixels.reshape(len(t.rows), 2, t.sides, length).transpose(2, 1, 0, 3)
    floats = scratch("floats", (t.sides, 2, bands[0].stop, length))
    left, *right = torch.from_numpy(floats).unbind()
    upper, lower = left.unbind()
    for rows in bands:
        np.copyto(floats, pixels[:, :, rows])
        if right:
            left.lerp_(right[0], across)
        upper.lerp_(lower, torch.from_numpy(t.down[rows]))
        yield floats[0, 0]


def _down_then_across(image: np.ndarray, t: Tables, bands: list[slice]) -> Iterator[np.ndarray]:
    """The same from whole source rows, blended first, which leaves half as many values to pick."""
    shape, across = (2, bands[0].stop, image.shape[1]), torch.from_numpy(t.across)
    pixels, floats = scratch("pixels", shape, np.uint8), scratch("floats", shape)
    picked = scratch("picked", (t.sides, shape[1], len(across)))
    (upper, lower), (left, *right) = torch.from_numpy(floats).unbind(), torch.from_numpy(picked).unbind()
    for rows in bands:
        np.copyto(floats, image.take(t.rows[rows].T, 0, pixels, "wrap"))
        upper.lerp_(lower, torch.from_numpy(t.down[rows]))
        for side, offsets in zip(picked, t.offsets, strict=False):
            floats[0].take(offsets, 1, side, "wrap")
        if right:
            left.lerp_(right[0], across)
        yield picked[0]


def _gather(image: np.ndarray, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """``image[rows][:, offsets]``. Memory gives whole rows faster than it gives bytes of them one by one."""
    step = min(max(_STRIP // image.shape[1], 1), len(rows))
    strip = scratch("strip", (step, image.shape[1]), np.uint8)
    pixels = scratch("pixels", (len(rows), len(offsets)), np.uint8)
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        image.take(part, 0, strip[: len(part)], "wrap").take(offsets, 1, pixels[start : start + step], "wrap")
    return pixels


def _settled(image: np.ndarray, t: Tables, y: np.ndarray, i: np.ndarray) -> np.ndarray:
    """The levels of these values of (h, L), by MNN's own sum."""
    places = t.rows.take(y, 0).T[:, None] * image.shape[1] + t.offsets.take(i, 1)
    arrays = *image.take(places).reshape(4, len(y)).astype(np.float32), t.across.take(i), t.down.take(y)
    *pixels, a, b = map(torch.from_numpy, arrays)
    return round_half_up(blend(pixels, a, b, smooth=False)).numpy()
