"""Chains of elementwise, integer and gathering operations, and copies of every kind."""

from dataclasses import dataclass

from ..code import functions
from ..code.memory import Kernel
from ..code.target import Target
from ..code.vectors import Vector
from ..plan.views import View
from .step import Fusing, cycles_of
from .tiles import Space, moved


@dataclass(eq=False)
class Map(Fusing):
    """A step that is all epilogue."""

    def accepts(self, out: View, operands: list[View], target: Target) -> bool:
        return True

    def cycles(self, target: Target) -> float:
        return self.epilogue_cycles(target)

    def emit(self, k: Kernel) -> None:
        space = Space([self.out, *self.epilogue.views])
        extents = space.vector(k.target.lanes)
        across, turned = self._transposed(space, extents, k.target)
        rows = min(space.sizes[across], k.target.lanes) if turned else 1
        with space.tiles(k, moved(extents, across, rows - 1)) as start:  # type: ignore[arg-type]
            squares = {}
            for view in turned:
                first, step = space.views[view].index(start), space.views[view].strides[-1]
                lines = [k.load(view.buffer, first + i * step, range(rows)) for i in range(extents[-1])]
                blank = [Vector.full(k, 0, view.dtype)] * (k.target.lanes - len(lines))
                squares[view] = functions.transpose(lines + blank)
            for row in range(rows):
                lanes = space.lanes(k, moved(start, across, row), extents)
                lanes.loaded = {view: square[row] for view, square in squares.items()}
                self.finish(lanes)

    def _transposed(self, space: Space, extents: list[int], target: Target) -> tuple[int, list[View]]:
        """The views whose neighbours lie along another axis than the output's, and that axis."""
        nodes = (*self.epilogue.nodes, self.epilogue)
        loads = list(dict.fromkeys(x.view for x in nodes if x.op == "load" and x.view))
        apart = [x for x in loads if abs(space.views[x].strides[-1]) > target.lanes // 4]
        cheap = cycles_of(self.epilogue, target) <= target.lanes  # Otherwise reading by lane hardly shows.
        for axis in range(space.rank - 1):
            turned = [x for x in apart if space.views[x].strides[axis] == 1]
            if turned and max(extents[:-1]) == 1 and cheap:
                return axis, turned
        return 0, []
