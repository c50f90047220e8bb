"""Choosing the int8 grid that does the outputs least harm."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.quantized.rounding import Grid, fake_quantize
from .survey import Values

_BINS = 384
_SURGES = {1: 4e-3, 2: 1e-3, 3: 3e-4, 4: 1e-4, 6: 2e-5}
"""The weight of new data that swings wider than the known data, by so many standard deviations."""
_UNSEEN = {3: 0.1, 4: 0.02, 5: 0.005}
"""The same for single values of a channel that has had few."""
_WIDEST = 5.0
_LEAST_SLOPE = 0.05
_PRIOR = 16
"""A bin with few values borrows this many from its inner neighbour."""
_COHERENCE = 4
"""Clipped values lie together and err the same way, so they harm more than independent noise would."""


class Costs(NamedTuple):
    """The squared errors of the outputs that a grid's rounding and clipping cause."""

    harm: float
    """For noise of variance 1."""
    edges: Tensor
    below: Tensor
    above: Tensor
    """For a grid that starts, or ends, at each of ``edges``."""

    def cheapest(self) -> tuple[float, float]:
        """The range that costs least."""
        edges, starts, ends = self.edges, self.edges.clamp(max=0)[:, None], self.edges.clamp(min=0)
        costs = self.harm * ((ends - starts) / 255) ** 2 / 12 + self.below[:, None] + self.above
        first, last = divmod(int(torch.where(edges > edges[:, None], costs, math.inf).argmin()), len(edges))
        start, end = float(starts[first]), float(ends[last])
        return (start, end) if end > start else (float(edges[0]), float(edges[-1]))

    def at(self, scale: float) -> tuple[float, Grid]:
        """The least cost with this scale, and its grid. Room to spare goes above, or to both sides."""
        edges, steps = self.edges.numpy(), np.arange(256 if self.edges[0] < 0 else 1)
        costs = np.interp(-steps * scale, edges, self.below.numpy())
        costs += np.interp((255 - steps) * scale, edges, self.above.numpy())
        best = int(np.median(steps[costs == costs.min()]))
        return self.harm * scale**2 / 12 + costs.min(), _spanning(-best * scale, 0, scale)


class Choice(NamedTuple):
    grid: Grid
    harm: float
    """The squared error that its rounding causes."""
    costs: Costs | None = None
    """Of other grids, if another would do."""


def choose_grid(seen: Sequence[Values], capped: bool, rectified: bool) -> Choice:
    """One grid for these tensors.

    A ``capped`` one ends by 6. ``rectified`` tensors only feed activation functions, which may ignore much of
    their negative side.
    """
    low = min(0.0, *(float(x.lows.min()) for x in seen))
    high = max(0.0, *(float(x.highs.max()) for x in seen))
    if high - low < 1e-20:
        return Choice(_spanning(0.0, 6.0), 0.0)
    harm = sum(float(x.harm.sum()) for x in seen)
    surges = _surges(seen)
    likely = torch.cat([x.likely(max(_UNSEEN)).flatten() for x in seen]).tolist()
    floor = low if _is_bound([-x.lows for x in seen]) else min([low * max(surges), *likely])
    ceiling = high if _is_bound([x.highs for x in seen]) else max([high * max(surges), *likely])
    ceiling = min(ceiling, 6.0) if capped else ceiling
    costs = _costs(seen, floor, ceiling, surges, rectified) if harm else None
    grid = free = _spanning(*(costs.cheapest() if costs else (floor, ceiling)))
    if not capped and len(seen) == 1:
        grid = min([grid, *_on_lattice(seen[0].values, low, high)], key=lambda grid: _harm(seen[0], grid))
    return Choice(grid, harm * grid.scale**2 / 12, costs if grid is free and not capped else None)


def _spanning(low: float, high: float, scale: float | None = None) -> Grid:
    scale = float(np.float32(scale or (high - low) / 255))
    return Grid(scale, float(np.clip(round(-128 - low / scale), -128, 127)))


def _is_bound(extremes: Sequence[Tensor]) -> bool:
    """Whether several chunks of the data reached the very same extreme, as pixels and ReLU6 do."""
    tops = torch.cat([x.amax(0) for x in extremes])
    return int((tops == tops.max()).sum()) > len(extremes)


def _surges(seen: Sequence[Values]) -> dict[float, float]:
    """Factors by which new data may swing wider than the known data, and their chances."""
    spreads = []
    for x in seen:
        centre = x.values.mean(1, True)
        swings = (x.highs - centre).maximum(centre - x.lows).amax(0)
        spreads.append(float(swings.clamp(min=1e-30).log().std(correction=0)))
    spread = min(max(sum(spreads) / len(spreads), 0.1), math.log(_WIDEST) / max(_SURGES))
    return {1.0: 1.0} | {math.exp(spread * count): chance for count, chance in _SURGES.items()}


def _costs(
    seen: Sequence[Values], low: float, high: float, surges: Mapping[float, float], rectified: bool
) -> Costs:
    """Clipping moves a value a long way, so its cost is the integral of the sensitivity along that way."""
    width, harm = (high - low) / _BINS, sum(float(x.harm.sum()) for x in seen)
    edges = low + width * torch.arange(_BINS + 1, dtype=torch.float64, device="cpu")
    counts, sums, population = (torch.zeros(_BINS, dtype=torch.float64, device="cpu") for _ in range(3))

    def histogram(values: Tensor, weights: Tensor) -> Tensor:
        bins = ((values.flatten() - low) / width).long().clamp(0, _BINS - 1)
        return torch.bincount(bins, weights.flatten(), _BINS)

    for x in seen:
        extremes, centre = torch.cat([x.lows, x.highs], 1), x.values.mean(1, True)
        counts += histogram(x.values, x.values.sign().abs())
        sums += histogram(x.values, x.harms)
        for deviations, count in _UNSEEN.items():
            population += histogram(likely := x.likely(deviations), likely.sign().abs()) * count
        for values, weight in ((x.values, 1 / x.share), (extremes, float(x.share < 1))):
            present = values.sign().abs()
            for factor, chance in surges.items():
                population += histogram(torch.lerp(centre, values, factor), present) * (chance * weight)
    mode, totals, sizes = int(counts.argmax()), sums.tolist(), counts.tolist()
    slopes = (sums / counts.clamp(min=1)).tolist()
    for i in (*range(mode + 1, _BINS), *range(mode - 1, -1, -1)):
        slopes[i] = (totals[i] + _PRIOR * slopes[i - 1 if i > mode else i + 1]) / (sizes[i] + _PRIOR)
    # An extreme value may do no harm only because another cancels it, and clipping would end that.
    least = _LEAST_SLOPE * sums.sum() * ((edges[1:] > 0) | (not rectified))
    # The kept values may miss the few places that matter, such as the token that a classifier reads.
    missed = sum(float(x.harm.sum()) * x.share for x in seen) / 2 - sums.sum()
    least = least.maximum(missed) / counts.sum().clamp(min=1)
    # Each edge's position on a scale where distance is the change in the outputs.
    warped = torch.cat([sums.new_zeros(1), sums.new_tensor(slopes).maximum(least).sqrt().cumsum(0) * width])
    above = (warped[1:] - warped[:, None]).clamp(min=0) ** 2 @ population
    below = (warped[:, None] - warped[:-1]).clamp(min=0) ** 2 @ population
    return Costs(harm, edges, _COHERENCE * below, _COHERENCE * above)


def _on_lattice(values: Tensor, low: float, high: float) -> list[Grid]:
    """Grids for evenly spaced values, such as pixels: their own, and others for when that misses by half."""
    if len(values[0, :2048].unique()) > 256 or len(levels := values[0].unique()) not in range(2, 257):
        return []
    step = float(levels.diff().min())
    step = float(levels[-1] - levels[0]) / round(float(levels[-1] - levels[0]) / step)
    fits = 64 <= (high - low) / step < 256
    spare = (255 * step - (high - low)) / 2 if low else 0
    return [_spanning(low - spare - k * step, high, step * (1 + k / 127)) for k in range(3)] if fits else []


def _harm(seen: Values, grid: Grid) -> float:
    rounded = fake_quantize(seen.values, grid.scale, grid.zero, grid.low, grid.high)
    return float(((rounded - seen.values) ** 2 * (seen.harms + seen.harms.mean())).sum())
