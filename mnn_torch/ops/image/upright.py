"""The fast path for the usual job: interleaved uint8 pixels, bilinear, a fixed matrix that scales and shifts.

A source row is one run of bytes, so a single table of byte offsets resamples it, picks and orders its
channels and lays them out. The results are bit for bit those of ``sampling.py``.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnn_torch.ops.image.grid import cached_grid, is_real, lasting
from mnn_torch.ops.image.matrices import FixedMatrix, Size, is_separable
from mnn_torch.ops.image.rounding import ALMOST_HALF, is_compiling, round_half_up
from mnn_torch.ops.image.sampling import blend, taps
from mnn_torch.ops.image.settings import Settings

# Values that one thread converts at a time: enough to hide the cost of a call, few enough for the cache.
_BAND = 52_000


class Tables(NamedTuple):
    """For h output rows of L values each. Axes of length 2 hold the nearer and the farther tap."""

    rows: Tensor  # (h, 2) source rows
    offsets: Tensor  # (2, L) bytes into a source row
    down: Tensor  # (h, 2) weights
    across: Tensor  # (2, L) weights
    scaling: Tensor  # (2, L) mean and normal
    inside: Tensor | None = None  # (h, L)


def applies(x: Tensor, matrix: FixedMatrix, s: Settings) -> bool:
    if not is_separable(matrix) or s.smooth or s.filter != "bilinear":
        return False
    if x.dtype != torch.uint8 or x.device.type != "cpu" or (s.layout != "NHWC" and x.shape[1] != 1):
        return False
    return is_compiling() or (is_real(x) and not torch._C._are_functorch_transforms_active())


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
    if is_compiling():
        out = _fused(x, Tables(*_tables_op(*key)), s.padding_value, count if planar else 1).to(dtype)
        return out if planar else out.view(x.shape[0], height, width, count)
    out = x.new_empty(
        x.shape[0], *((count, height, width) if planar else (height, width, count)), dtype=dtype
    )
    rows = out.transpose(1, 2) if planar else out.flatten(2).unsqueeze(2)
    _in_bands(x, _tables(*key), s.padding_value, rows)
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
            torch.stack([1 - b, b], 1),
            spread(torch.stack([1 - a, a]).unsqueeze(2)),
            spread(torch.tensor(scaling, dtype=torch.float32, device=cpu).view(2, 1, -1)),
            None if inside is None else spread(inside[0].unsqueeze(2)),
        )


def _fused(x: Tensor, t: Tables, fill: int, planes: int) -> Tensor:
    """One expression, which the compiler turns into one loop over (N, planes, h, L / planes)."""
    offsets, across, scaling = [table.view(2, planes, 1, -1) for table in (t.offsets, t.across, t.scaling)]
    # The tables are in bounds by construction, and checking them again costs a third of the time.
    read = torch.ops.aten._unsafe_index
    pixels = [read(x, [None, t.rows[:, i, None], offsets[j]]).float() for i in (0, 1) for j in (0, 1)]
    out = round_half_up(blend(pixels, across[1], t.down[:, 1:], smooth=False))
    if t.inside is not None:
        out = torch.where(t.inside.unflatten(1, (planes, -1)).transpose(0, 1), out, fill)
    return (out - scaling[0]) * scaling[1]


def _in_bands(x: Tensor, t: Tables, fill: int, out: Tensor) -> None:
    """``_fused`` a few rows at a time and in place. Whole-image temporaries cost more than the arithmetic."""
    height, length = t.rows.shape[0], t.offsets.shape[1]
    bands = -(-height * length // (_BAND * torch.get_num_threads()))
    band = -(-height // bands)
    # One allocation, which the allocator keeps between calls; it hands several back to the system.
    sizes = [16 * band * length, 32 * band * length, 4 * band * length, 2 * band * x.shape[2]]
    doubles, floats, gathered, strips = x.new_empty(sum(sizes)).split(sizes)
    total, term = doubles.view(torch.float64).view(2, band, length)
    pixels, weights = floats.view(torch.float32).view(2, band, 2, 2, length)
    gathered, strips = gathered.view(2 * band, -1), strips.view(2 * band, -1)
    top_left, top_right, low_left, low_right = pixels.flatten(1, 2).unbind(1)
    offsets, pixel_rows = t.offsets.view(1, -1).expand(2 * band, -1), pixels.view(2 * band, -1)
    level = weights.view(4, band, length)[0]
    result, (mean, normal) = level.view(band, *out.shape[2:]), t.scaling
    rows, down = t.rows.flatten(), t.down.view(height, 2, 1, 1)
    wide_left, wide_down = 1 - t.across[1].double(), t.down[:, 1:].double()
    padding = x.new_full((), fill, dtype=torch.float32)

    for image, target in zip(x, out, strict=True):
        for start in range(0, height, band):
            start = min(start, height - band)  # The last band overlaps, so that all have one shape.
            stop = start + band
            torch.index_select(image, 0, rows[2 * start : 2 * stop], out=strips)
            pixel_rows.copy_(torch.gather(strips, 1, offsets, out=gathered))
            term.copy_(low_left).mul_(wide_left)
            pixels.mul_(torch.mul(down[start:stop], t.across, out=weights))
            total.copy_(top_left.add_(top_right)).addcmul_(term, wide_down[start:stop])
            level.copy_(total.add_(term.copy_(low_right))).add_(ALMOST_HALF).floor_()
            if t.inside is not None:
                torch.where(t.inside[start:stop], level, padding, out=level)
            level.sub_(mean).mul_(normal)
            target[start:stop] = result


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
    kinds = [(height, 2, torch.int64), (2, length, torch.int64), (height, 2, torch.float32)]
    kinds += [(2, length, torch.float32)] * 2 + [(height, length, torch.bool)] * clip
    return [torch.empty(rows, columns, dtype=dtype, device="cpu") for rows, columns, dtype in kinds]
