"""3x3 convolution by Winograd's method, which interpolates at 0, infinity and pairs of opposite points."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..code.indices import Index
from ..code.memory import Buffer, Kernel
from ..code.target import Target
from ..code.vectors import Vector
from ..plan.views import View
from .panels import LINE, Panels
from .product import store_row
from .step import Fusing
from .tiles import even_tile, tile_start

POINTS = {2: (1.0,), 4: (0.625, 1.5)}
"""For each side of an output tile, the positive points. Those near 1 keep rounding errors small."""

_FAR_RUN = 6  # Tiles of rows in a run, where the weights are not in the second cache.
_FAR_WEIGHT = 12  # Rows that a weight must meet to hide its way from memory, in each thread.


def cycles(target: Target, unit: int, shape: Sequence[int], channels: int, threads: int) -> float:
    """Roughly what a convolution to (N, H, W, O) costs in tiles of this side. 1 is the plain sum."""
    batch, height, width, outputs = shape
    tiles, points = batch * math.ceil(height / unit) * math.ceil(width / unit), (unit + 2) ** 2
    depth = channels if unit > 1 else 9 * channels
    row = Panels.best(target, outputs, depth, channels).cycles(depth)
    products = (points if unit > 1 else 1) * row * max(tiles, _FAR_WEIGHT * threads)
    vectors = math.ceil(channels / target.lanes) + math.ceil(outputs / target.lanes)
    return products + (unit > 1) * tiles * points * vectors * 5


@dataclass(eq=False)
class Winograd(Fusing):
    """From ``image``, (N, H, W, C) and padded to whole tiles, with constant (O, C, 3, 3) ``weight``.

    The method spreads a NaN or an infinity over its tile, so a result that is not finite is a doubt.
    """

    image: View
    weight: View
    unit: int

    def cycles(self, target: Target) -> float:
        return cycles(target, self.unit, self.out.shape, self.image.shape[3], 1)

    def emit(self, k: Kernel) -> None:
        (batch, height, width, outputs), channels = self.out.shape, self.image.shape[3]
        grid = batch, math.ceil(height / self.unit), math.ceil(width / self.unit)
        tiles, points, lanes = math.prod(grid), (self.unit + 2) ** 2, k.target.lanes
        panels = Panels.best(k.target, outputs, channels, channels)
        weights = View.constant(
            panels.pack(_filters(self.weight.tensor(), POINTS[self.unit])).transpose(0, 1)
        )
        span, groups = self._cut(k, panels, tiles, weights.buffer.nbytes)
        rows = panels.rows(span)
        # A thread's scratch holds a run of tiles at each point: their inputs, then one panel of products.
        taken, given = _whole(channels, lanes), _whole(panels.width, lanes)
        scratch = Buffer(points * (span * (taken + given) + 2 * LINE), private=True)
        inputs = View(scratch, (points, span), (span * taken + LINE, taken))
        products = View(scratch, (points, span), (span * given + LINE, given), points * inputs.strides[0])

        with k.grid([math.ceil(tiles / span), groups]) as (run, group):
            first = tile_start(k, run, span, tiles)
            with k.loop(span) as tile:
                self._spread(k, k.unravel(first + tile, grid), inputs, tile)
            with k.loop(*k.part(panels.count, group, groups)[::-1]) as panel:
                with k.loop(points) as point, k.loop(math.ceil(span / rows)) as step:
                    tile = tile_start(k, step, rows, span)
                    read = panels.packed_reader(k, weights, weights.index([panel, point]), step)
                    starts = [inputs.index([point, tile + row]) for row in range(rows)]
                    for row, line in enumerate(panels.multiply(k, scratch, starts, [channels], [1], read)):
                        for i, x in enumerate(line):
                            k.store(x, scratch, products.index([point, tile + row]) + i * lanes)
                with k.loop(span) as tile:
                    self._collect(k, k.unravel(first + tile, grid), products, tile, panels, panel)

    def _cut(self, k: Kernel, panels: Panels, tiles: int, weights: int) -> tuple[int, int]:
        """The tiles in a run, and the groups of panels that threads share if runs are too few."""
        tile = (self.unit + 2) ** 2 * (self.image.shape[3] + panels.width) * 4
        near = weights <= k.target.level2 // 2
        # Each run reads all weights, so where they come from far away, long runs beat cached ones.
        span = min(max(k.target.level2 // 4 // tile, panels.most_rows), 2 * panels.most_rows)
        span = span if near else _FAR_RUN * panels.most_rows
        runs = math.ceil(tiles / span)
        if not near and panels.count >= k.threads and runs % k.threads:
            return even_tile(tiles, span), k.threads
        return math.ceil(tiles / (math.ceil(runs / k.threads) * k.threads)), 1

    def _spread(self, k: Kernel, place: list[Index], inputs: View, tile: Index) -> None:
        side, channels = self.unit + 2, self.image.shape[3]
        count = min(channels, k.target.lanes)
        with k.loop(math.ceil(channels / count)) as step:
            n, y, x, c = (
                place[0],
                place[1] * self.unit,
                place[2] * self.unit,
                tile_start(k, step, count, channels),
            )

            def pixel(i: int, j: int) -> Vector:
                return k.load(self.image.buffer, self.image.index([n, y + i, x + j, c]), range(count))

            for i, row in enumerate(_both_ways(_to_points, pixel, side, POINTS[self.unit])):
                for j, value in enumerate(row):
                    k.store(value, inputs.buffer, inputs.index([i * side + j, tile]) + c)

    def _collect(
        self, k: Kernel, place: list[Index], products: View, tile: Index, panels: Panels, panel: Index
    ) -> None:
        side, count = self.unit + 2, min(panels.width, k.target.lanes)
        with k.loop(math.ceil(panels.width / count)) as step:
            c = tile_start(k, step, count, panels.width)

            def product(i: int, j: int) -> Vector:
                return k.load(products.buffer, products.index([i * side + j, tile]) + c)

            pixels = _both_ways(_from_points, product, side, POINTS[self.unit])
            corners = (
                pixels[0][0] + pixels[0][-1] + (pixels[-1][0] + pixels[-1][-1])
            )  # They hold every point.
            k.doubt((corners * 0.0).compare("ne", 0.0), count)
            column = panels.start(k, panel) + c
            for i, row in enumerate(pixels[: self.out.shape[1]]):
                with k.below(place[1] * self.unit + i, self.out.shape[1]) as y:
                    for j, value in enumerate(row[: self.out.shape[2]]):
                        with k.below(place[2] * self.unit + j, self.out.shape[2]) as x:
                            store_row(self, k, [value], column, count, lambda v: v.index([place[0], y, x]))


Transform = Callable[[list[Vector], Sequence[float]], list[Vector]]


def _both_ways(
    transform: Transform, read: Callable[[int, int], Vector], side: int, points: Sequence[float]
) -> list[list[Vector]]:
    columns = [transform([read(i, j) for i in range(side)], points) for j in range(side)]
    return [transform(list(row), points) for row in zip(*columns, strict=True)]


def _to_points(line: list[Vector], points: Sequence[float]) -> list[Vector]:
    """For each point, the line weighted by the polynomial that vanishes at all the other finite points."""

    def vanishing(values: list[Vector], roots: Sequence[float]) -> Vector:
        for root in roots:
            values = [low.fma(-root * root, high) for low, high in zip(values, values[1:], strict=False)]  # noqa: RUF007
        return values[0]

    results = [vanishing(line[0::2], points)]
    for point in points:
        others = [other for other in points if other != point]
        even, odd = vanishing(line[2::2], others), vanishing(line[1:-1:2], others)
        results += [odd.fma(point, even), odd.fma(-point, even)]
    return [*results, vanishing(line[1::2], points)]


def _from_points(line: list[Vector], points: Sequence[float]) -> list[Vector]:
    """Result ``i`` is the sum of each value times its point to the power of ``i``."""
    pairs = [
        (line[1 + 2 * i] + line[2 + 2 * i], line[1 + 2 * i] - line[2 + 2 * i]) for i in range(len(points))
    ]
    results = []
    for power in range(len(line) - 2):
        total = line[0] if power == 0 else line[-1] if power == len(line) - 3 else None
        for point, pair in zip(points, pairs, strict=True):
            total = pair[power % 2].fma(point**power, total) if total else pair[power % 2] * point**power
        assert total
        results.append(total)
    return results


def _filters(weight: Tensor, points: Sequence[float]) -> Tensor:
    """(O, C, 3, 3) as (points, C, O)."""
    finite = [0.0, *(sign * point for point in points for sign in (1, -1))]
    rows = [[p**i / math.prod(p - q for q in finite if q != p) for i in range(3)] for p in finite]
    line = torch.tensor([*rows, [0.0, 0.0, 1.0]], dtype=torch.float64, device="cpu")
    taps = weight.permute(2, 3, 1, 0).reshape(9, -1)
    return (torch.kron(line, line).float() @ taps).view(-1, *weight.shape[1::-1])


def _whole(count: int, lanes: int) -> int:
    return math.ceil(count / lanes) * lanes
