"""Sums and extremes over axes or windows: reductions, pooling and depthwise convolution."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..code import functions
from ..code.indices import Integer
from ..code.memory import Kernel
from ..code.target import Target
from ..code.vectors import Variable, Vector
from ..plan.expressions import Expr
from ..plan.views import View
from .primitives import Lanes
from .step import Fusing, cycles_of
from .tiles import Space, even_tile, moved

COMBINE: dict[str, functions.Combine] = {
    "add": operator.add,
    "mul": operator.mul,
    "maximum": functions.maximum,
    "minimum": functions.minimum,
}
_CHAINS = 8  # Independent totals, to hide the latency of an addition on two pipes.
_MOST_UNROLLED = 9
_BLOCK = 256  # Longer sums are made of partial sums, so that rounding errors stay small.

Add = Callable[[Sequence[Integer], list[Vector]], list[Vector]]


def identity(combine: str, dtype: torch.dtype) -> Any:
    if combine in ("add", "mul") or dtype == torch.bool:
        return int(combine in ("mul", "minimum"))
    ends = (
        (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    return ends[combine == "minimum"]


@dataclass(eq=False)
class Reduce(Fusing):
    """Combines ``term`` over the axes that its views have after those of ``out``."""

    term: Expr
    combine: str

    def accepts(self, out: View, operands: list[View], target: Target) -> bool:
        axis = self.out.innermost
        return axis is None or super().accepts(
            out.move(axis, -1), [x.move(axis, -1) for x in operands], target
        )

    def cycles(self, target: Target) -> float:
        terms = self.term.views[0].size / target.lanes
        return terms * max(cycles_of(self.term, target) - 1, 1) + self.epilogue_cycles(target)

    def emit(self, k: Kernel) -> None:
        space = Space([self.out, *self.epilogue.views], self.term.views)
        largest = max((space.views[x] for x in self.term.views), key=lambda x: x.distinct)
        along = len(space.sizes) > space.rank and largest.strides[-1] == 1
        long = space.sizes[-1] >= k.target.lanes // 2 and abs(largest.strides[space.rank - 1]) != 1
        (self._along_lanes if along and long else self._across_lanes)(k, space)

    def _across_lanes(self, k: Kernel, space: Space) -> None:
        """Each lane has a total of its own. Neighbouring windows share their loads."""
        extents, axis = space.vector(k.target.lanes), max(space.rank - 2, 0)
        step = extents[axis]
        count = even_tile(space.sizes[axis] // step, _CHAINS)
        unrolled = (
            space.sizes[-1] if len(space.sizes) > space.rank and space.sizes[-1] <= _MOST_UNROLLED else 0
        )

        def add(start: Sequence[Integer], totals: list[Vector]) -> list[Vector]:
            for i in range(count):
                for j in range(unrolled or 1):
                    point = moved(moved(start, axis, i * step), len(start) - 1, j)
                    totals[i] = self._add(space.lanes(k, point, extents), totals[i])
            return totals

        with space.tiles(k, moved(extents, axis, (count - 1) * step)) as start:  # type: ignore[arg-type]
            loops = [(i, space.sizes[i], 1) for i in range(space.rank, len(space.sizes) - bool(unrolled))]
            for i, total in enumerate(self._loop(k, loops, start, self._start(k, count), add)):
                self.finish(space.lanes(k, moved(start, axis, i * step), extents), total)

    def _along_lanes(self, k: Kernel, space: Space) -> None:
        """A vector holds neighbouring terms of one total, and its lanes are combined at the end."""
        width, last, axis = k.target.lanes, len(space.sizes) - 1, space.rank - 1
        count, ones = even_tile(space.sizes[axis], min(width, _CHAINS // 2)), [1] * len(space.sizes)
        whole, rest = divmod(space.sizes[last], width)

        def vectors(lanes: int) -> Add:
            extents = [*ones[:-1], lanes]
            return lambda start, totals: [
                self._add(space.lanes(k, moved(start, axis, i), extents), total, masked=lanes < width)
                for i, total in enumerate(totals)
            ]

        def line(start: Sequence[Integer], totals: list[Vector]) -> list[Vector]:
            if whole:
                totals = self._loop(k, [(last, whole, width)], start, totals, vectors(width))
            return vectors(rest)(moved(start, last, whole * width), totals) if rest else totals

        extents = [count if i == axis else 1 for i in range(len(ones))]
        with space.tiles(k, extents) as start:
            loops = [(i, space.sizes[i], 1) for i in range(space.rank, last)]
            totals = self._loop(k, loops, start, self._start(k, count), line)
            self.finish(space.lanes(k, start, extents), *functions.fold(totals, width, COMBINE[self.combine]))

    def _loop(
        self,
        k: Kernel,
        loops: list[tuple[int, int, int]],
        start: Sequence[Integer],
        totals: list[Vector],
        add: Add,
    ) -> list[Vector]:
        """The totals after ``add`` has run at each point of these loops, each an (axis, count, step)."""
        if not loops:
            return add(start, totals)
        (axis, count, step), inner = loops[0], loops[1:]
        long = self.combine == "add" and math.prod(n for _, n, _ in loops) > _BLOCK
        block = min(count, max(_BLOCK // math.prod(n for _, n, _ in inner), 1)) if long else count
        variables = [Variable(x) for x in totals]
        with k.loop(math.ceil(count / block)) as outer:
            parts = [Variable(x) for x in self._start(k, len(totals))] if long else variables
            with k.loop(k.minimum(outer * block + block, count), outer * block) as i:
                sums = self._loop(k, inner, moved(start, axis, i * step), [x.get() for x in parts], add)
                for variable, x in zip(parts, sums, strict=True):
                    variable.set(x)
            for variable, part in zip(variables, parts, strict=True) if long else ():
                variable.set(variable.get() + part.get())
        return [x.get() for x in variables]

    def _start(self, k: Kernel, count: int) -> list[Vector]:
        return [Vector.full(k, identity(self.combine, self.term.dtype), self.term.dtype)] * count

    def _add(self, lanes: Lanes, total: Vector, masked: bool = False) -> Vector:
        if self.combine == "add" and self.term.op == "mul" and total.dtype.is_floating_point:
            a, b = map(lanes.evaluate, self.term.args)
            new = a.fma(b, total)
        else:
            new = COMBINE[self.combine](total, lanes.evaluate(self.term))
        kept = [i if i < lanes.count else i + total.lanes for i in range(total.lanes)]
        return new.shuffle(kept, total) if masked else new
