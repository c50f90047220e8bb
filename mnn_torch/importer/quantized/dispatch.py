"""Lowering each op the way MNN runs it: in float, in int8 between casts, or on explicit integers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ...format import schema
from ...format.schema import Op, OpType
from ...graph.traits import Trait, has
from ...ops.quantized.rounding import Grid
from ..builder import Builder
from ..registry import Lowering
from ..values import Value
from . import annotated, casts, codes, integers
from .calls import Call
from .plan import Plan, alike, annotations, check, has_own_views


class Dispatch:
    """Stands between a walk over a graph and the lowerings. A graph with no integers passes through.

    Annotated tensors stay floats in real units. One that MNN holds as int8 lies on its grid; one that a
    float op wrote does not, and is rounded only for the int8 ops that read it. This class tracks which
    is which; the rules for each op are in :mod:`.annotated` and :mod:`.integers`.
    """

    def __init__(self, b: Builder, ops: Sequence[Op], tensors: Sequence[str]) -> None:
        self.b, self.ops = b, ops
        net = b.context.net
        graph = next((item for item in net.subgraphs if b.graph_name and item.name == b.graph_name), None)
        declared = annotations((graph or net).extra_tensor_describe)
        names = set(net.output_name)
        outputs = graph.outputs if graph else [i for i, name in enumerate(tensors) if name in names]
        self.plan = Plan(ops, declared, outputs) if declared else None
        self._on_grid: dict[int, Value] = {}
        self.held_in_int8: set[int] = set()

    def lower(self, lowering: Lowering, op: Op, inputs: list[Value]) -> list[Value]:
        """The outputs of the builder's current op."""
        call: Call[Grid | None] = Call(self.b, lowering, op, inputs, None, None)
        if inputs and inputs[0].dtype in codes.BYTES:
            return self._on_integers(call)
        if self.plan is None or not inputs or not op.output_indexes or not inputs[0].dtype.is_floating_point:
            return call.run(*inputs)
        if has_own_views(op):
            view = self._copied(self.plan.input_view(self.b.op_index), inputs[0])
            call = replace(call, inputs=[view, *inputs[1:]])
        in_int8 = self._in_int8(call)
        results = [in_int8] if in_int8 else self._in_float(call)
        for i, tensor in enumerate(op.output_indexes[: len(results)]):
            self._on_grid.pop(tensor, None)
            (self.held_in_int8.add if in_int8 else self.held_in_int8.discard)(tensor)
            results[i] = self._copied(tensor, results[i])
        return results

    def _in_int8(self, c: Call[Grid | None]) -> Value | None:
        """The result of the op's int8 kernel, if MNN would choose that."""
        op, kernel = c.op, annotated.KERNELS.get(c.op.type)
        if has(op.type, Trait.VIEW):
            return None
        read = op.input_indexes[: kernel and kernel.quantised_inputs]
        target, sources = self._grid(op.output_indexes[0]), [self._grid(tensor) for tensor in read]
        if not (kernel and target and sources[0] and all(sources)) or len(op.output_indexes) > 1:
            return None
        call = Call(c.b, c.lowering, op, c.inputs, sources[0], target)
        if not kernel.applies(call):
            return None
        return kernel.compute(
            replace(call, inputs=[*map(self._cast, read, c.inputs), *c.inputs[len(read) :]])
        )

    def _in_float(self, c: Call[Grid | None]) -> list[Value]:
        is_binary = isinstance(c.op.main, schema.BinaryOp) and len(c.inputs) == 2
        return c.run(*(self._broadcast(c.op, *c.inputs) if is_binary else c.inputs))

    def _on_integers(self, c: Call[Grid | None]) -> list[Value]:
        op, x = c.op, c.inputs[0]
        if op.type in (OpType.Int8ToFloat, OpType.Dequantize) and x.const is not None and x.meta.numel() > 1:
            position = self._constants.get(op.input_indexes[0])
            if position is not None and (y := casts.learned_constant(c.b, op, x, position)):
                return [y]
        source, target = self._grid(op.input_indexes[0]), self._grid(next(iter(op.output_indexes), -1))
        rule = integers.RULES.get(op.type)
        return (rule and rule(replace(c, source=source, target=target))) or c.run(*c.inputs)

    def _grid(self, tensor: int) -> Grid | None:
        grid = self.plan.grids.get(tensor) if self.plan else None
        return grid and check(grid)

    def _copied(self, view: int, x: Value) -> Value:
        """``x`` after the copy that makes it, which is in int8 if all its tensors share a grid."""
        assert self.plan is not None
        grid, sources = self._grid(view), self.plan.copies.get(view)
        if not sources or grid is None or not grid.scale or not x.dtype.is_floating_point or x.is_static:
            return x
        if not all(alike(self._grid(tensor), grid) for tensor in sources):
            return x
        x = x if self.held_in_int8.issuperset(sources) else codes.snap(self.b, x, grid)
        self.held_in_int8.add(view)
        return x

    def _broadcast(self, op: Op, x: Value, y: Value) -> list[Value]:
        """The operands of a float op. MNN expands the smaller one with a copy, in int8 if it has a grid."""
        sizes = x.meta.numel(), y.meta.numel()
        if min(sizes) == 1 or not (x.exact and y.exact) or annotated.becomes_a_loop(op.main, x, y):
            return [x, y]
        pairs = zip(op.input_indexes, (x, y), sizes, strict=True)
        return [
            self._cast(i, item) if size < max(sizes) and not item.is_static else item
            for i, item, size in pairs
        ]

    def _cast(self, tensor: int, x: Value) -> Value:
        grid = self._grid(tensor)
        if tensor in self.held_in_int8 or grid is None:
            return x
        if tensor not in self._on_grid:
            self._on_grid[tensor] = codes.snap(self.b, x, grid)
        return self._on_grid[tensor]

    @cached_property
    def _constants(self) -> dict[int, int]:
        """The position of each Const that only one op reads, by its tensor."""
        reads = Counter(tensor for op in self.ops for tensor in op.input_indexes)
        stored = ((i, op.output_indexes) for i, op in enumerate(self.ops) if op.type == OpType.Const)
        return {tensor: i for i, tensors in stored for tensor in tensors if reads[tensor] == 1}
