"""Chains of elementwise, integer and gathering operations, and copies of every kind."""

from dataclasses import dataclass, replace

from ..code import functions
from ..code.memory import Kernel
from ..code.target import Target
from ..code.vectors import Vector
from ..plan.views import View
from .step import Fusing, Step, cycles_of
from .tiles import Space, moved

_MOST_SIBLINGS = 4


@dataclass(eq=False)
class Map(Fusing):
    """A step that is all epilogue. Once fusion is done, it runs as one of some :class:`Siblings`."""

    def accepts(self, out: View, operands: list[View], target: Target) -> bool:
        return True

    def cycles(self, target: Target) -> float:
        return self.epilogue_cycles(target)


@dataclass(eq=False)
class Siblings(Step):
    """Maps of one shape in one loop, such as the channels of a picture. What they share is read once."""

    maps: list[Map]

    def takes(self, step: Map) -> bool:
        """Whether a step that follows fills another part of the same buffer from some of the same ones."""
        first, read = self.maps[0].out, {view.buffer for view in self.reads()}
        if replace(step.out, offset=first.offset) != first:
            return False
        own = {view.buffer for view in step.reads()}
        return (
            len(self.maps) < _MOST_SIBLINGS
            and first.buffer not in own | read
            and (own == read or bool(own & read))
        )

    def reads(self) -> list[View]:
        return [view for step in self.maps for view in step.reads()]

    def writes(self) -> list[View]:
        return [step.out for step in self.maps]

    def cycles(self, target: Target) -> float:
        return sum(step.cycles(target) for step in self.maps)

    def emit(self, k: Kernel) -> None:
        space = Space([*self.writes(), *self.reads()])
        extents = space.vector(k.target.lanes)
        across, turned = self._transposed(space, extents, k.target)
        rows = min(space.sizes[across], k.target.lanes) if turned else 1
        with space.tiles(k, moved(extents, across, rows - 1)) as start:  # type: ignore[arg-type]
            squares = {}
            for view in turned:
                first, stride = space.views[view].index(start), space.views[view].strides[-1]
                lines = [k.load(view.buffer, first + i * stride, range(rows)) for i in range(extents[-1])]
                blank = [Vector.full(k, 0, view.dtype)] * (k.target.lanes - len(lines))
                squares[view] = functions.transpose(lines + blank)
            for row in range(rows):
                lanes = space.lanes(k, moved(start, across, row), extents)
                lanes.loaded = {view: square[row] for view, square in squares.items()}
                for step in self.maps:
                    step.finish(lanes)

    def _transposed(self, space: Space, extents: list[int], target: Target) -> tuple[int, list[View]]:
        """The views whose neighbours lie along another axis than the output's, and that axis."""
        nodes = [node for step in self.maps for node in (*step.epilogue.nodes, step.epilogue)]
        loads = list(dict.fromkeys(x.view for x in nodes if x.op == "load" and x.view))
        apart = [x for x in loads if abs(space.views[x].strides[-1]) > target.lanes // 4]
        # Beside a costly expression, reading by lane hardly shows.
        cheap = sum(cycles_of(step.epilogue, target) for step in self.maps) <= target.lanes
        for axis in range(space.rank - 1):
            turned = [x for x in apart if space.views[x].strides[axis] == 1]
            if turned and max(extents[:-1]) == 1 and cheap:
                return axis, turned
        return 0, []
