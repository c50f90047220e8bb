"""Matrix products. A convolution is one whose rows are overlapping windows of an image."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from ..code.indices import Index, Integer
from ..code.memory import Kernel, Offsets
from ..code.target import Target
from ..code.vectors import Vector
from ..plan.views import Ints, View, merged
from .panels import Panels
from .primitives import Lanes
from .step import Fusing
from .tiles import tile_start

_SHARED_READ = 4  # What another core has just written is this much dearer to read than a weight.
_MOST_POINTERS = 9  # Rows whose addresses stay in registers beside the loops' own.


@dataclass(eq=False)
class Product(Fusing):
    """``out[..., n]`` is the sum over ``k`` of ``a[..., k] * b[..., k, n]``, where ``k`` may be several axes.

    Both are float32, or ``a`` is uint8 and ``b`` an int8 constant. Unless ``b`` is constant, it has one axis
    ``k``, and neighbours along ``n``. The outer axes along which ``b`` does not change are the rows.
    """

    a: View
    b: View

    def cycles(self, target: Target) -> float:
        multiplications = (
            self.a.size * math.ceil(self.out.shape[-1] / target.lanes) * self.a.dtype.itemsize / 4
        )
        return multiplications / 2 + self.b.distinct / 8 + self.epilogue_cycles(target)

    def emit(self, k: Kernel) -> None:
        outer = range(self.out.ndim - 1)
        batch = [axis for axis in outer if self.b.strides[axis]]
        terms = sorted(range(len(outer), self.a.ndim), key=lambda axis: -abs(self.a.strides[axis]))
        sizes, (strides,) = merged(self.a.shape, [self.a.strides], terms)
        sizes, strides = sizes or [1], strides or [1]
        depth, run = math.prod(sizes), sizes[-1] if strides[-1] == 1 and self.b.is_constant else 1
        panels = Panels.best(k.target, self.out.shape[-1], depth, run, 4 // self.a.dtype.itemsize)
        rows = _Rows(self, [axis for axis in outer if axis not in batch], panels)
        b = self.b.axes([*batch, *terms, -1])
        if b.is_constant:
            b = View.constant(panels.pack(b.tensor().reshape(*b.shape[: len(batch)], depth, -1)))
        chunks, by_columns = self._chunks(k, panels, rows, depth)
        counts = [panels.count, chunks] if by_columns else [chunks, panels.count]
        with k.grid([*(self.out.shape[axis] for axis in batch), *counts]) as point:
            panel, chunk = point[-2:] if by_columns else point[:-3:-1]
            first, end = k.part(rows.tiles, chunk, chunks)
            column = panels.start(k, panel)
            with k.loop(end, first) as tile:
                index = rows.locator(k, tile, batch, point[:-2])
                read = self._reader(k, panels, b, point[:-2], panel, tile - first)
                starts = [index(self.a, row) for row in range(rows.height)]
                for row, line in enumerate(panels.multiply(k, self.a.buffer, starts, sizes, strides, read)):
                    store_row(self, k, line, column, panels.width, functools.partial(index, row=row))

    def _chunks(self, k: Kernel, panels: Panels, rows: "_Rows", depth: int) -> tuple[int, bool]:
        """Into how many runs the rows are cut, and whether threads share the columns rather than those.

        A run meets every panel while it is in the second cache, or tile by tile if all panels fit the first.
        """
        weights = panels.panel_bytes(depth) * panels.count
        if weights <= k.target.level1 // 2 and rows.tiles >= k.threads:
            return rows.tiles, False
        matrices = self.a.size // (rows.count * depth)
        own = min(self.a.size // matrices, self.a.buffer.size) * self.a.dtype.itemsize
        chunks = math.ceil(own / (k.target.level2 / 4))
        by_columns = weights > _SHARED_READ * own and own <= k.target.level2 // 2
        if by_columns:
            chunks = k.threads // math.gcd(matrices * panels.count, k.threads)
        elif matrices % k.threads:
            chunks = math.ceil(chunks / k.threads) * k.threads
        return min(chunks, rows.tiles), by_columns

    def _reader(
        self, k: Kernel, panels: Panels, b: View, matrix: list[Index], panel: Index, turn: Index
    ) -> Callable[[Index], list[Vector]]:
        if self.b.is_constant:
            return panels.packed_reader(k, b, b.index([*matrix, panel]), turn)
        first, lanes = b.index(matrix) + panels.start(k, panel), k.target.lanes
        runs = [(i, range(min(lanes, panels.width - i))) for i in range(0, panels.width, lanes)]
        return lambda step: [k.load(b.buffer, first + step * b.strides[-2] + i, run) for i, run in runs]


def store_row(
    step: Fusing, k: Kernel, line: list[Vector], column: Index, width: int, index: Callable[[View], Index]
) -> None:
    """Finish ``width`` neighbouring results. ``index`` gives the start of their row in any view."""
    for start, x in zip(range(0, width, k.target.lanes), line, strict=True):
        count = min(k.target.lanes, width - start)

        def locate(view: View, start: int = start, count: int = count) -> tuple[Index, Offsets]:
            stride = view.strides[-1]
            return index(view) + (column + start) * stride, [lane * stride for lane in range(count)]

        step.finish(Lanes(k, count, locate), x)


class _Rows:
    """The rows of a product in tiles, which stay within lines of an image if that wastes little."""

    def __init__(self, step: Product, axes: Ints, panels: Panels) -> None:
        self.axes = sorted(axes, key=lambda axis: -abs(step.out.strides[axis]))
        views = [step.a, step.out, *step.epilogue.views]
        sizes, _ = merged(step.out.shape, [x.strides for x in views], self.axes)
        self.count, self.line = math.prod(sizes), sizes[-1] if sizes else 1
        self.height = panels.rows(self.line)
        flat = panels.rows(self.count)
        if len(merged(step.a.shape, [step.a.strides], self.axes)[0]) > 1 and flat > _MOST_POINTERS:
            flat = _MOST_POINTERS
        in_lines = self.count // self.line * panels.rows_cycles(self.line, self.height)
        if panels.rows_cycles(self.count, flat) < 0.95 * in_lines:
            self.line, self.height = self.count, flat
        self.per_line = math.ceil(self.line / self.height)
        self.tiles = self.count // self.line * self.per_line

    def locator(self, k: Kernel, tile: Index, batch: Ints, matrix: list[Index]) -> Callable[..., Index]:
        """From a view, and a row of this tile, to that row's first element."""
        line, place = k.divmod(tile, self.per_line)
        start = tile_start(k, place, self.height, self.line)

        @functools.cache
        def index(view: View, row: int) -> Index:
            sizes, (strides,) = merged(view.shape, [view.strides], self.axes)
            point: list[Integer]
            if sizes and sizes[-1] % self.line == 0:
                *outer, inner = k.unravel(line, [*sizes[:-1], sizes[-1] // self.line])
                point = [*outer, inner * self.line + start + row]
            else:
                point = [*k.unravel(line * self.line + start + row, sizes)]
            own = View(view.buffer, tuple(sizes), tuple(strides)).index(point)
            return view.axes(batch).index(matrix) + own

        return index
