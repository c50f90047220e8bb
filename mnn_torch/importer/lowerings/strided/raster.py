"""Raster, which does all the data movement in static models."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ....format.schema import DataFormat, Extra, OpType
from ....ops import strided
from ....ops.strided import Window
from ... import limits, probe
from ...builder import Builder
from ...registry import lowers
from ...specs import layout_of
from ...values import Value

_TYPES = {(0, 8): torch.int8, (0, 32): torch.int32, (1, 8): torch.uint8, (2, 32): torch.float32}
"""By Halide's type code and number of bits."""
_MERGED_AXES = 3
_Region = tuple[Value, Window, Window]
"""A tensor, the window that is read from it, and the window that this is written to."""


@lowers(OpType.Raster)
def raster(b: Builder, p: Extra | None, *inputs: Value) -> Value:
    lists = {a.key: a.list.i for a in p.attr if a.list} if p else {}
    settings = {a.key: a.i for a in p.attr} if p else {}
    numbers, first = lists.get("region", ()), inputs[0] if inputs else b.anchor
    if "shape" not in settings or len(numbers) != 11 * len(inputs):
        raise ValueError(f"it needs a shape, and a region for each of its {len(inputs)} inputs")
    shape = checked_shape(lists.get("shape", ()))
    code, bits = next(key for key, dtype in _TYPES.items() if dtype == first.dtype)
    dtype = _TYPES.get((settings.get("code", code), settings.get("bits", bits)))
    if dtype is None or any(x.dtype != dtype for x in inputs):
        raise ValueError("its inputs and its output must have one element type")
    layout = layout_of(DataFormat(settings["format"])) if "format" in settings else first.layout

    count, regions = math.prod(shape), []
    for i, x in enumerate(inputs):
        row = tuple(numbers[11 * i : 11 * i + 11])
        source, target = Window(row[0], row[8:], row[1:4]), Window(row[4], row[8:], row[5:8])
        # For a reversed slice, MNN adds regions that lie wholly past the end of the output.
        if min(target.sizes) > 0 and x.meta.numel() and strided.bounds(target)[0] < count:
            check_inside(target, count)
            regions.append((x, source, target))
    for _ in range(_MERGED_AXES):
        regions = _merge_runs(regions)
    return _assemble(b, [_piece(b, *region) for region in regions], shape, dtype).tagged(layout)


def _merge_runs(regions: list[_Region]) -> list[_Region]:
    """Regions that differ only by evenly spaced offsets, as one region with a further axis."""
    runs: list[list[_Region]] = []
    for region in regions:
        run = runs[-1] if runs else []
        alike = run and region[0] is run[0][0] and all(region[k][1:] == run[0][k][1:] for k in (1, 2))  # type: ignore[index]
        if alike and (len(run) == 1 or _spacing(run[-1], region) == _spacing(*run[:2])):
            run.append(region)
        else:
            runs.append([region])
    merged = []
    for first, *rest in runs:
        source, target = (
            Window(window.offset, (1 + len(rest), *window.sizes), (step, *window.strides))
            for window, step in zip(first[1:], _spacing(first, [*rest, first][0]), strict=True)
        )
        merged.append((first[0], source, target) if rest else first)
    return merged


def _spacing(first: _Region, second: _Region) -> tuple[int, int]:
    return second[1].offset - first[1].offset, second[2].offset - first[2].offset


def _piece(b: Builder, x: Value, source: Window, target: Window) -> tuple[Value, Any]:
    """What a region reads, and where that goes. Windows enter the graph as plain tuples."""
    piece = b.call(strided.read, x, tuple(source), probe=_probe_read)
    # Elements of one region that land on one place are added up.
    sizes = list(target.sizes)
    if summed := [axis for axis in (-3, -2, -1) if sizes[axis] > 1 and not target.strides[axis]]:
        piece = b.call(
            torch.sum, piece, summed, keepdim=True, dtype=None if x.dtype.is_floating_point else x.dtype
        )
    return piece, (target.offset, tuple(piece.meta.shape), target.strides)


def _assemble(
    b: Builder, regions: list[tuple[Value, Any]], shape: Sequence[int], dtype: torch.dtype
) -> Value:
    if not regions:
        return b.call(strided.zeros, b.anchor, shape, dtype)
    count, ordered = math.prod(shape), sorted(regions, key=lambda region: strided.bounds(region[1]))
    flat = probe.meta([count], dtype)
    pieces, windows = zip(*ordered, strict=True)
    if strided.tiles(windows, count):
        y = b.call(strided.join, pieces, windows, probe=lambda *_: flat)
    else:
        pieces, windows = zip(*regions, strict=True)
        if sum(piece.meta.numel() for piece in pieces) > limits.MAX_CONSTANT_ELEMENTS:
            raise ValueError(
                f"its scattered regions are past the limit of {limits.MAX_CONSTANT_ELEMENTS:,} elements"
            )
        table = b.call(
            strided.window_table, b.anchor, windows, count, probe=lambda *_: probe.meta([count], torch.int32)
        )
        y = b.call(strided.place, pieces, table, probe=lambda *_: flat)
    return b.call(torch.reshape, y, shape)


def check_inside(window: Window, count: int) -> None:
    low, high = strided.bounds(window)
    if low < 0 or high > count:
        raise ValueError(f"a region reaches elements {low} to {high - 1} of a tensor of {count}")


def _probe_read(x: torch.Tensor, window: Window) -> torch.Tensor:
    check_inside(window, x.numel())
    return probe.meta(window[1], x.dtype)


def checked_shape(dims: Sequence[int]) -> tuple[int, ...]:
    if min(dims, default=0) < 0 or len(dims) > limits.MAX_RANK or math.prod(dims) > limits.MAX_ELEMENTS:
        raise ValueError(f"a tensor cannot have the shape {list(dims[: limits.MAX_RANK + 1])}")
    return tuple(dims)
