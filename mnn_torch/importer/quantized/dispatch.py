"""Lowering each op the way MNN runs it: in float, in int8 between casts, or on explicit integers."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from ...format import schema
from ...format.schema import Op, OpType, PoolType
from ...format.schema import UnaryOpOperation as Unary
from ...format.weights import has_codes
from ...graph.traits import Trait, has
from ...ops.quantized import kernels
from ...ops.quantized.rounding import Grid, Rounding
from .. import probe
from ..builder import Builder
from ..lowerings.resizing import coordinates_of
from ..registry import Lowering
from ..values import Stored, Value
from . import casts, codes, layers
from .plan import Plan, annotations, check, data_inputs, has_own_views

Run = Callable[..., list[Value]]
"""The op's ordinary lowering, as a function of its inputs."""

_CONVOLUTIONS = (OpType.Convolution, OpType.ConvolutionDepthwise, OpType.ConvInt8, OpType.DepthwiseConvInt8)
_POOLS = (OpType.Pooling, OpType.Pooling3D)
_RESIZES = (OpType.Interp, OpType.Resize)
_ALWAYS = (OpType.Softmax, OpType.LayerNorm, OpType.Scale, OpType.PReLU, *_RESIZES)
_SIGN_OPS: dict[Unary, Rounding] = {Unary.ABS: "floor", Unary.NEG: "trunc", Unary.SIGN: "trunc"}


class Dispatch:
    """Stands between a walk over a graph and the lowerings. A graph with no integers passes through.

    Annotated tensors stay floats in real units. One that MNN holds as int8 lies on its grid; one that a
    float op wrote does not, and is rounded only for the int8 ops that read it.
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

        def run(*given: Value) -> list[Value]:
            result = lowering(self.b, op, list(given))
            return [result] if isinstance(result, Value) else list(result)

        if any(x.dtype in codes.BYTES for x in inputs[:1]):
            return self._on_integers(run, op, inputs)
        if self.plan is None or not inputs or not op.output_indexes or not inputs[0].dtype.is_floating_point:
            return run(*inputs)
        if has_own_views(op):
            inputs = [self._copied(self.plan.input_view(self.b.op_index), inputs[0]), *inputs[1:]]
        int8 = not has(op.type, Trait.VIEW) and self._runs_in_int8(op, inputs)
        if not int8 and isinstance(op.main, schema.BinaryOp) and len(inputs) == 2:
            inputs = self._broadcast(op, *inputs)
        results = self._in_int8(run, op, inputs) if int8 else run(*inputs)
        for i, tensor in enumerate(op.output_indexes[: len(results)]):
            self._on_grid.pop(tensor, None)
            (self.held_in_int8.add if int8 else self.held_in_int8.discard)(tensor)
            results[i] = self._copied(tensor, results[i])
        return results

    def _grid(self, tensor: int) -> Grid | None:
        grid = self.plan.grids.get(tensor) if self.plan else None
        return grid and check(grid)

    def _copied(self, view: int, x: Value) -> Value:
        """``x`` after the copy that makes it, which is in int8 if all its tensors share a grid."""
        assert self.plan is not None
        grid, sources = self._grid(view), self.plan.copies.get(view)
        if not sources or grid is None or not grid.scale or not x.dtype.is_floating_point or x.is_static:
            return x
        if not all(_alike(self._grid(tensor), grid) for tensor in sources):
            return x
        x = x if self.held_in_int8.issuperset(sources) else codes.snap(self.b, x, grid)
        self.held_in_int8.add(view)
        return x

    def _broadcast(self, op: Op, x: Value, y: Value) -> list[Value]:
        """The operands of a float op. MNN expands the smaller one with a copy, in int8 if it has a grid."""
        sizes = x.meta.numel(), y.meta.numel()
        if min(sizes) == 1 or not (x.exact and y.exact) or _becomes_a_loop(op.main, x, y):
            return [x, y]
        pairs = zip(op.input_indexes, (x, y), sizes, strict=True)
        return [
            self._cast(i, item) if size < max(sizes) and not item.is_static else item
            for i, item, size in pairs
        ]

    def _runs_in_int8(self, op: Op, inputs: list[Value]) -> bool:
        """See ``_supportQuant`` in ``source/backend/cpu/CPUBackend.cpp``."""
        read = op.input_indexes[: 1 if op.type in _RESIZES else None]
        target, sources, p = self._grid(op.output_indexes[0]), [self._grid(i) for i in read], op.main
        if target is None or None in sources or len(op.output_indexes) > 1:
            return False
        if op.type in _CONVOLUTIONS:
            return len(inputs) == 1 and isinstance(p, schema.Convolution2D) and has_codes(p)
        if op.type == OpType.Pooling or (op.type == OpType.Pooling3D and inputs[0].rank < 5):
            return _alike(sources[0], target) and (op.type == OpType.Pooling or not has_own_views(op))
        if op.type == OpType.ReLU:
            return sources[0] is target and not getattr(p, "slope", 0)
        if op.type == OpType.UnaryOp and isinstance(p, schema.UnaryOp):
            return len(p.table_int8) > 0 or p.op_type in _SIGN_OPS
        if op.type == OpType.BinaryOp and isinstance(p, schema.BinaryOp):
            return len(inputs) == 2 and not _becomes_a_loop(p, *inputs)
        return op.type in _ALWAYS

    def _in_int8(self, run: Run, op: Op, inputs: list[Value]) -> list[Value]:
        assert self.plan is not None
        b, p = self.b, op.main
        source, target = self.plan.grids[op.input_indexes[0]], self.plan.grids[op.output_indexes[0]]
        count = 1 if op.type in _RESIZES else len(inputs)
        x, *rest = *map(self._cast, op.input_indexes, inputs[:count]), *inputs[count:]
        if op.type in _CONVOLUTIONS:
            return [self._convolve(p, x, source, target)]
        if op.type in _POOLS and getattr(p, "type", None) == PoolType.AVEPOOL:
            p = p if op.type == OpType.Pooling else schema.Pool(type=p.type, is_global=True)
            return [codes.dequantize(b, codes.pool(b, p, codes.quantize(b, x, source, "even")), target)]
        if op.type in (*_POOLS, OpType.ReLU):
            return run(x, *rest)
        if op.type in _RESIZES:
            return [_resize(b, run, x, rest, source, target)]
        if op.type == OpType.Scale and isinstance(p, schema.Scale) and len(p.scale_data) and not rest:
            return [_scale(b, p, x, source, target)]
        y = run(x, *rest)[0]
        if op.type == OpType.UnaryOp:
            return [_unary(b, p, x, y, source, target)]
        # Each kernel has its own idea of where the zero point goes in before rounding.
        zero = {OpType.BinaryOp: 0, OpType.PReLU: target.zero + 128}.get(op.type, target.zero)
        return [codes.snap(b, y, codes.with_zero(target, zero)) if y.dtype.is_floating_point else y]

    def _cast(self, tensor: int, x: Value) -> Value:
        grid = self._grid(tensor)
        if tensor in self.held_in_int8 or grid is None:
            return x
        if tensor not in self._on_grid:
            self._on_grid[tensor] = codes.snap(self.b, x, grid)
        return self._on_grid[tensor]

    def _convolve(self, p: schema.Convolution2D, x: Value, source: Grid, target: Grid) -> Value:
        b = self.b
        if layers.form_of(p) == "float_bias":
            return layers.convolve(b, p, x, source, target)
        # This form maps codes to codes, whatever they stand for.
        given = codes.from_codes(b, codes.quantize(b, x, source, "even"))
        y = layers.convolve_codes(b, p, given, *layers.own_grids(p))
        return y if y.dtype.is_floating_point else codes.dequantize(b, codes.codes_of(b, y), target)

    def _on_integers(self, run: Run, op: Op, inputs: list[Value]) -> list[Value]:
        b, p, (x, *rest) = self.b, op.main, inputs
        if op.type in (OpType.Int8ToFloat, OpType.Dequantize) and x.const is not None and x.meta.numel() > 1:
            position = self._constants.get(op.input_indexes[0])
            if position is not None and (y := casts.learned_constant(b, op, x, position)):
                return [y]
        source, target = self._grid(op.input_indexes[0]), self._grid(next(iter(op.output_indexes), -1))
        convolves = op.type in _CONVOLUTIONS and isinstance(p, schema.Convolution2D)
        if convolves and source and target and layers.form_of(p) == "float_bias":
            return [layers.convolve_codes(b, p, x, source, target)]
        if op.type == OpType.Pooling and isinstance(p, schema.Pool):
            return [codes.from_codes(b, codes.pool(b, p, codes.codes_of(b, x)), x.dtype)]
        if op.type in (*_RESIZES, OpType.ReLU) and x.dtype == torch.int8:
            grid, twin = Grid(zero=target.zero if target else 0), codes.codes_of(b, x)
            steps = codes.dequantize(b, twin, grid)
            y = run(steps, *rest)[0] if op.type == OpType.ReLU else _resize(b, run, steps, rest, grid, grid)
            return [codes.from_codes(b, codes.quantize(b, y, grid))]
        if op.type == OpType.Cast and codes.has_twin(x) and run(*inputs)[0].dtype.is_floating_point:
            return [codes.codes_of(b, x)]
        data = data_inputs(op) if has(op.type, Trait.MOVES) or op.type == OpType.ReLU6 else []
        if any(codes.has_twin(inputs[i]) for i in data) and all(inputs[i].dtype == x.dtype for i in data):
            twins = [codes.codes_of(b, item) if i in data else item for i, item in enumerate(inputs)]
            return [codes.from_codes(b, y, x.dtype) for y in run(*twins)]
        return run(*inputs)

    @cached_property
    def _constants(self) -> dict[int, int]:
        """The position of each Const that only one op reads, by its tensor."""
        reads = Counter(tensor for op in self.ops for tensor in op.input_indexes)
        stored = ((i, op.output_indexes) for i, op in enumerate(self.ops) if op.type == OpType.Const)
        return {tensor: i for i, tensors in stored for tensor in tensors if reads[tensor] == 1}


def _alike(first: Grid | None, second: Grid) -> bool:
    return first is not None and (first.scale, first.zero) == (second.scale, second.zero)


def _becomes_a_loop(p: schema.BinaryOp, x: Value, y: Value) -> bool:
    """Whether MNN broadcasts with a loop, which has no int8 kernel. See ``geometry/GeometryBinary.cpp``."""
    if p.activation_type or x.layout != y.layout or x.layout == "NC4HW4" or not (x.exact and y.exact):
        return False
    small, large = sorted((x.meta.numel(), y.meta.numel()))
    return 1 < small < large == np.prod(np.broadcast_shapes(x.meta.shape, y.meta.shape))


def _resize(b: Builder, run: Run, x: Value, rest: list[Value], source: Grid, target: Grid) -> Value:
    """MNN resizes the codes and never rescales them, even when the two grids differ."""
    p = b.op.main
    steps = codes.quantize(b, x, codes.with_zero(source, 0), "even")
    y = run(steps, *rest)[0]
    kind = p.resize_type if isinstance(p, schema.Interp) else 2
    by_scales = bool(rest) and rest[0].dtype.is_floating_point and rest[0].meta.numel() == x.rank
    plain = x.rank == 4 and x.layout != "NHWC" and x.meta.shape[:2] == y.meta.shape[:2]
    if kind == 2 and plain and (not by_scales or rest[0].const is not None):
        scales = b.numbers(rest[0])[2:] if by_scales else [None, None]
        mode = coordinates_of(p, by_scales) if isinstance(p, schema.Interp) else "asymmetric"
        y = b.call(kernels.bilinear, steps, b.sizes(y)[2:], scales, mode, probe=_probe_resize)
    if kind in (2, 3):
        limits = Grid(zero=target.zero) if kind == 2 else replace(target, scale=1.0)
        y = codes.quantize(b, y, codes.with_zero(limits, 0))
    return codes.dequantize(b, y, Grid(target.scale, 0 if kind in (2, 3) else target.zero - source.zero))


def _probe_resize(x: torch.Tensor, sizes: Sequence[int], *_: object) -> torch.Tensor:
    return probe.meta([*x.shape[:2], *sizes])


def _scale(b: Builder, p: schema.Scale, x: Value, source: Grid, target: Grid) -> Value:
    weights = {"weight": Stored("scale_data", p.scale_data)}
    weights |= {"bias": Stored("bias_data", p.bias_data)} if len(p.bias_data) else {}
    grids = {"input_grid": source, "output_grid": target}
    module = kernels.Int8Scale(len(p.scale_data), "bias" in weights, layout=x.layout, device="meta", **grids)
    return codes.snap(b, b.layer(module, x, weights=weights), codes.with_zero(target, 0), "even")


def _unary(b: Builder, p: schema.UnaryOp, x: Value, y: Value, source: Grid, target: Grid) -> Value:
    """The int8 result, given the float one. See ``source/backend/cpu/CPUUnary.cpp``."""
    if not len(p.table_int8):
        zero = target.zero + (128 if p.op_type == Unary.ABS else 0)
        return codes.snap(b, y, codes.with_zero(target, zero), _SIGN_OPS[p.op_type])
    if len(p.table_int8) < 255:
        raise ValueError(f"its table needs 255 entries, got {len(p.table_int8)}")
    given, table = codes.quantize(b, x, source, "even"), b.constant(p.table_int8)
    return b.call(kernels.look_up, given, table, y, target.scale, target.zero, probe=probe.unchanged)
