"""The core of every matrix product: a few rows times a panel of columns, summed in registers."""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..code import functions
from ..code.indices import Index
from ..code.memory import Buffer, Kernel
from ..code.target import Target
from ..code.vectors import Variable, Vector
from ..plan.views import Ints, View
from .tiles import even_tile, tile_start

LINE = 16  # Words in a cache line.
_MOST_ROWS = 12  # Each row may need a register for its address.
_MOST_UNROLLED = 120  # Multiplications in the body of a loop.


@dataclass(frozen=True)
class Panels:
    """How the columns of a product are cut up.

    A panel is ``vectors`` wide. Where columns are too few to fill vectors, ``fold`` neighbouring lanes hold
    partial sums of one column. A lane multiplies ``bytes_`` terms at once: 4 for int8, and otherwise 1.
    """

    target: Target
    columns: int
    vectors: int
    fold: int = 1
    bytes_: int = 1

    @staticmethod
    def best(target: Target, columns: int, depth: int, run: int = 1, bytes_: int = 1) -> "Panels":
        """The quickest for sums of ``depth`` terms, which lie in memory in runs of ``run``."""
        folds = [2**i for i in range(target.lanes.bit_length()) if run % (2**i * bytes_) == 0]
        widths = range(1, target.registers // 4 + 1)
        options = (Panels(target, columns, vectors, fold, bytes_) for fold in folds for vectors in widths)
        return min(options, key=lambda panels: panels.cycles(depth))

    @property
    def width(self) -> int:
        return min(self.vectors * self.target.lanes // self.fold, self.columns)

    @property
    def count(self) -> int:
        return math.ceil(self.columns / self.width)

    @property
    def step(self) -> int:
        """The terms that one multiplication takes from a row."""
        return self.fold * self.bytes_

    @property
    def most_rows(self) -> int:
        return min((self.target.registers - self.vectors - 1) // self.vectors, _MOST_ROWS)

    def rows(self, count: int) -> int:
        """The height of the tiles that cover so many rows the quickest."""
        options = {even_tile(count, most) for most in range(1, self.most_rows + 1)}
        return min(sorted(options), key=lambda rows: self.rows_cycles(count, rows))

    def rows_cycles(self, count: int, rows: int) -> float:
        """Roughly what one step costs for so many rows, in tiles of this height."""
        return math.ceil(count / rows) * self._step_cycles(rows)

    def cycles(self, depth: int) -> float:
        """Roughly what a row of the product costs."""
        rows, cached = self.most_rows, self.panel_bytes(depth) <= self.target.level2 * 0.6
        ends = rows * self.vectors * (1 + (self.fold > 1) / 2) + 20
        return (
            self.count * (depth / self.step * self._step_cycles(rows) * (1 if cached else 1.5) + ends) / rows
        )

    def _step_cycles(self, rows: int) -> float:
        """Two multiplications or loads start in a cycle and take four. Loads are never quite free."""
        return max(rows * self.vectors, rows + self.vectors, 8) / 2 + (rows + 2 * self.vectors) / 10

    def panel_bytes(self, depth: int) -> int:
        return depth // self.step * self.vectors * self.target.lanes * 4

    def start(self, k: Kernel, panel: Index) -> Index:
        return tile_start(k, panel, self.width, self.columns)

    def pack(self, matrices: Tensor) -> Tensor:
        """(..., depth, columns) as (..., panels, 32-bit words), in the order in which they are read."""
        starts = [min(i * self.width, self.columns - self.width) for i in range(self.count)]
        *batch, depth, _ = matrices.shape
        room = self.vectors * self.target.lanes // self.fold
        packed = matrices.new_empty(*batch, self.count, depth // self.step, room, self.step)
        for i, start in enumerate(starts):
            panel = F.pad(matrices[..., start : start + self.width], (0, room - self.width))
            packed.select(-4, i).copy_(panel.unflatten(-2, (-1, self.step)).mT)
        return packed.flatten(-3).view(torch.int32 if self.bytes_ > 1 else packed.dtype)

    def packed_reader(
        self, k: Kernel, packed: View, first: Index, turn: Index
    ) -> Callable[[Index], list[Vector]]:
        """From the number of a step to its vectors, in the packed panel at ``first``.

        Weights come from far away the first time, so each ``turn`` over a panel fetches a piece of the next.
        """
        lanes, words, first = self.target.lanes, packed.shape[-1], k.settle(packed.buffer, first)
        piece = words // (self.vectors * lanes) * LINE
        ahead = k.settle(packed.buffer, first + words + k.minimum(turn, math.ceil(words / piece) - 1) * piece)

        def read(step: Index) -> list[Vector]:
            if packed.buffer.nbytes > self.target.level1:
                k.prefetch(packed.buffer, ahead + step * LINE)
            return [
                k.load(packed.buffer, first + (step * self.vectors + i) * lanes) for i in range(self.vectors)
            ]

        return read

    def multiply(
        self,
        k: Kernel,
        buffer: Buffer,
        rows: Sequence[Index],
        sizes: Ints,
        strides: Ints,
        read: Callable[[Index], list[Vector]],
    ) -> list[list[Vector]]:
        """For each row, its products with the panel, as vectors of neighbouring columns.

        A row's terms lie in ``buffer`` along axes with these sizes and strides. ``read`` gives the panel.
        """
        dtype = torch.int32 if self.bytes_ > 1 else torch.float32
        sizes, strides = [*sizes[:-1], sizes[-1] // self.step], [*strides[:-1], strides[-1] * self.step]
        most = max(_MOST_UNROLLED // (len(rows) * self.vectors), 1)
        looped = next(axis for axis in range(len(sizes) + 1) if math.prod(sizes[axis:]) <= most)
        rows = [k.settle(buffer, row) for row in rows]
        totals = [[Variable(Vector.full(k, 0, dtype)) for _ in range(self.vectors)] for _ in rows]
        with contextlib.ExitStack() as stack:
            outer = [stack.enter_context(k.loop(size)) for size in sizes[:looped]]
            sums = [[x.get() for x in row] for row in totals]
            for inner in itertools.product(*map(range, sizes[looped:])):
                step, shift = Index(), Index()
                for i, size, stride in zip([*outer, *inner], sizes, strides, strict=True):
                    step, shift = step * size + i, shift + i * stride  # type: ignore[operator]
                panel = read(step)
                for row, line in zip(rows, sums, strict=True):
                    x = k.repeat(buffer, row + shift, self.step, dtype)
                    line[:] = [self._add(total, x, w) for total, w in zip(line, panel, strict=True)]
            for variable, total in zip(itertools.chain(*totals), itertools.chain(*sums), strict=True):
                variable.set(total)
        folded = [functions.fold([x.get() for x in row], self.fold, operator.add) for row in totals]
        return [row[: math.ceil(self.width / self.target.lanes)] for row in folded]

    def _add(self, total: Vector, x: Vector, weights: Vector) -> Vector:
        return functions.add_byte_products(total, x, weights) if self.bytes_ > 1 else x.fma(weights, total)
