"""Which tensors of an annotated graph have a grid. See ``Pipeline::encode`` in ``source/core/Pipeline.cpp``.

MNN first turns every op that only moves data into a view, and fuses chains of views into one copy
where a kernel needs the result. Annotations then spread along those copies and a few other ops.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ...format.schema import DataType, Op, OpType, TensorDescribe
from ...graph.traits import Trait, has
from ...ops.quantized.rounding import Grid

Links = dict[int, dict[int, None]]


def data_inputs(op: Op) -> list[int]:
    """The positions of the inputs whose elements a move copies."""
    if has(op.type, Trait.JOINS):
        return list(range(len(op.input_indexes)))
    return [0, 2] if op.type == OpType.Padding and len(op.input_indexes) > 2 else [0]


def has_own_views(op: Op) -> bool:
    """Whether ``op`` is a float op that reads and writes through temporary views."""
    if op.type == OpType.Reduction:
        return len(getattr(op.main, "dim", ())) != 1
    if op.type == OpType.Pooling3D:
        return not getattr(op.main, "is_global", False)
    return op.type == OpType.InnerProduct


def annotations(described: Iterable[TensorDescribe]) -> dict[int, Grid]:
    """The int8 grids that a graph declares, by tensor."""
    grids = {}
    for item in described:
        info = item.quant_info
        if info is not None and info.type in (DataType.DT_INVALID, DataType.DT_INT8):
            grids[item.index] = Grid(info.scale, info.zero, info.min, info.max)
    return grids


def check(grid: Grid) -> Grid:
    if not (grid.scale == 0 or 1e-38 < abs(grid.scale) < math.inf):
        raise ValueError(f"{grid.scale} cannot be the scale of a quantised tensor")
    if not (math.isfinite(grid.zero) and -256 <= grid.low <= grid.high <= 255):
        raise ValueError(f"a quantised tensor cannot span {grid.low} to {grid.high} with zero {grid.zero}")
    return grid


def alike(first: Grid | None, second: Grid) -> bool:
    """Whether codes mean the same on both grids."""
    return first is not None and (first.scale, first.zero) == (second.scale, second.zero)


class Plan:
    """``grids`` holds each tensor's grid, and ``copies`` the sources of each view that is really copied.

    Tensors that share an annotation by spreading share the object. MNN's own temporaries have negative ids.
    """

    def __init__(self, ops: Sequence[Op], declared: Mapping[int, Grid], outputs: Iterable[int]) -> None:
        self.grids = dict(declared)
        self.copies: dict[int, list[int]] = {}
        self._views: dict[int, list[int]] = {}
        self._edges: list[tuple[list[int], int]] = []
        for index, op in enumerate(ops):
            self._add(index, op)
        read = {tensor for op in ops for tensor in op.input_indexes}
        for tensor in [*outputs, *(view for view in self._views if view not in read)]:
            self._copy(tensor)
        self._spread()

    @staticmethod
    def input_view(index: int) -> int:
        """The temporary through which the op at ``index`` reads, if it has views of its own."""
        return -1 - 2 * index

    def _add(self, index: int, op: Op) -> None:
        inputs, outputs = op.input_indexes, op.output_indexes
        if not inputs or not outputs or has(op.type, Trait.SHAPE_ONLY):
            return
        if op.type == OpType.Identity:
            self._views.update((new, [old]) for old, new in zip(inputs, outputs, strict=False))
        elif has(op.type, Trait.VIEW):
            self._views.update((tensor, [inputs[i] for i in data_inputs(op)]) for tensor in outputs)
        elif has_own_views(op):
            view = self.input_view(index)
            self._views.update({view: [inputs[0]], outputs[0]: [view - 1]})
            self._copy(view)
        else:
            for tensor in inputs:
                self._copy(tensor)
            if has(op.type, Trait.SHARES_GRID):
                self._edges.append((list(inputs[: 1 if op.type == OpType.Interp else None]), outputs[0]))

    def _copy(self, view: int) -> None:
        if view not in self._views:
            return
        found, seen = list(self._views.pop(view)), set()
        self.copies[view] = sources = []
        for tensor in found:
            if tensor not in seen:
                seen.add(tensor)
                if tensor in self._views:
                    found += self._views[tensor]
                else:
                    sources.append(tensor)
        self._edges.append((sources, view))

    def _spread(self) -> None:
        forward: Links = defaultdict(dict)
        backward: Links = defaultdict(dict)
        for inputs, output in self._edges:
            if len(inputs) == 1 and output not in self.grids:
                forward[inputs[0]][output] = None
            for tensor in inputs:
                if tensor not in self.grids:
                    backward[output][tensor] = None
        for links, opposite in ((forward, backward), (backward, forward)):
            for targets in opposite.values():
                for tensor in targets if len(targets) > 1 else ():
                    links.pop(tensor, None)
        for _ in range(3):
            if not (self._follow(forward) or self._follow(backward)):
                break

    def _follow(self, links: Links) -> bool:
        """Hand grids down from the start of each chain, and say whether any changed."""
        seen = {tensor for targets in links.values() for tensor in targets}
        pending, changed = [tensor for tensor in links if tensor not in seen], False
        done = set()
        for tensor in pending:
            if tensor in self.grids and tensor not in done:
                done.add(tensor)
                for target in links.get(tensor, ()):
                    changed |= self.grids.get(target) is not self.grids[tensor]
                    self.grids[target] = self.grids[tensor]
                    pending.append(target)
        return changed
