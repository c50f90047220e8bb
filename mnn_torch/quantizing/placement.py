"""Which tensors get a grid, which share one, and which ops are kept out of int8.

MNN runs an op in int8 whenever all of its tensors have a grid, and hands grids on to neighbours. So beyond
the layers' inputs and outputs, the work is to keep it from kernels that are wrong or coarse.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ..format.builder import NetBuilder
from ..format.interface import output_names
from ..format.schema import (
    BinaryOp,
    BinaryOpOperation,
    DataType,
    Eltwise,
    EltwiseType,
    Interp,
    Net,
    Op,
    OpType,
    QuantizedFloatParam,
    TensorDescribe,
    TensorQuantInfo,
    UnaryOp,
    UnaryOpOperation,
)
from ..graph.traits import Trait, has
from ..importer.quantized.plan import Plan, data_inputs
from ..ops.quantized.rounding import Grid
from .network import Network, Site
from .sets import DisjointSets

_RESIZES = (OpType.Interp, OpType.Resize)
_POOLS = (OpType.Pooling, OpType.Pooling3D)
_ARITHMETIC = (BinaryOpOperation.ADD, BinaryOpOperation.SUB, BinaryOpOperation.MUL)
_COARSE = (OpType.Softmax, OpType.LayerNorm)
_TRUNCATING = (UnaryOpOperation.ABS, UnaryOpOperation.NEG, UnaryOpOperation.SIGN)
_NEAREST = (1, 4)


@dataclass(eq=False)
class Group:
    """Tensors that share a grid, so that moving data between them costs neither time nor precision."""

    tensors: list[int] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    """Those whose values the grid has to cover."""
    capped: bool = False
    """Whether its end stands for the 6 of a ReLU6."""


class Placement:
    """The groups that make ``sites`` run in int8."""

    def __init__(self, network: Network, sites: Iterable[Site]) -> None:
        self.network = network
        self.ops = [network.net.oplists[i] for i in network.positions]
        self.layers = {network.net.oplists[site.position].output_indexes[0] for site in sites}
        self.writers = {tensor: op for op in self.ops for tensor in op.output_indexes}
        self.readers = Counter(tensor for op in self.ops for tensor in op.input_indexes)
        names = set(output_names(network.net))
        self.outputs = [i for i, name in enumerate(network.net.tensor_name) if name in names]
        self.readers.update(self.outputs)
        self._sets, self._declared = DisjointSets[int](), dict[int, None]()
        self._capped: set[int] = set()
        for op in self.ops:
            if op.output_indexes[0] in self.layers and op.main.common.relu6:
                self._capped.add(op.output_indexes[0])
            elif (sources := self.copied(op)) and self._capped.issuperset(sources):
                self._capped.update(op.output_indexes)
        for tensor in sorted(self.layers):
            self._declare(tensor)
            self._declare(self.writers[tensor].input_indexes[0])
        while self._stop_spreading():
            pass
        self.groups = self._groups()

    def annotate(self, net: Net, grids: Mapping[Group, Grid]) -> Net:
        """``net`` with these grids, and with what keeps MNN from running the wrong ops on them."""
        declared = {tensor: grids[group] for group in self.groups for tensor in group.tensors}
        pools = [op for op in self.ops if op.type in _POOLS]
        for op in pools * 2:  # Moving a whole group can bring it level with an earlier one.
            self._tell_apart(declared, op)
        # A ReLU only runs in int8 on a grid that it got by spreading.
        relus = {
            op.output_indexes[0] for op in self.ops if self._layer_before(op) is not None
        } & declared.keys()
        spread = self._spread({tensor: grid for tensor, grid in declared.items() if tensor not in relus})
        declared = {t: grid for t, grid in declared.items() if t not in relus or spread.get(t) != grid}
        known = self._spread(declared)
        b = NetBuilder(replace(net, oplists=[]))
        for op in net.oplists:
            read = op.input_indexes[: 1 if op.type in _RESIZES else None]
            if read and all(tensor in known for tensor in (*read, *op.output_indexes[:1])):
                op = self._made_safe(b, op, known)
            b.ops.append(_with_grids(op, known) if not self.layers.isdisjoint(op.output_indexes) else op)
        described = {item.index: item for item in net.extra_tensor_describe}
        for tensor, grid in declared.items():
            info = TensorQuantInfo(grid.scale, grid.zero, grid.low, grid.high, DataType.DT_INT8)
            described[tensor] = replace(
                described.get(tensor) or TensorDescribe(index=tensor), quant_info=info
            )
        return b.net(extra_tensor_describe=list(described.values()))

    def _made_safe(self, b: NetBuilder, op: Op, grids: Mapping[int, Grid]) -> Op:
        """An op that MNN would run in int8, or the same op behind one whose result has no grid."""
        p, first, output = op.main, op.input_indexes[0], op.output_indexes[0]
        if op.type == OpType.BinaryOp and isinstance(p, BinaryOp):
            shapes = {self.network.shapes.get(tensor) for tensor in op.input_indexes}
            if p.op_type in _ARITHMETIC and not p.activation_type:
                return op
            if p.op_type in _ARITHMETIC and len(shapes) == 1 and grids[output].zero == grids[output].low:
                return replace(op, main=replace(p, activation_type=0))  # The grid's end is the ReLU.
        elif isinstance(p, UnaryOp):
            if p.op_type not in _TRUNCATING and not len(p.table_int8):
                return op
        elif op.type in _RESIZES:
            if output in self._declared or (isinstance(p, Interp) and p.resize_type in _NEAREST):
                return op
        elif op.type not in _COARSE and not (has(op.type, Trait.CONVOLVES) and self._is_held_back(op)):
            return op
        same = Eltwise(type=EltwiseType.MAXIMUM)
        fence = b.add(OpType.Eltwise, same, first, first, name=f"{b.tensors[output]}__float")
        return replace(op, input_indexes=(fence, *op.input_indexes[1:]))

    def _is_held_back(self, op: Op) -> bool:
        """Whether a layer has integer weights that are not for an int8 kernel."""
        packed = getattr(op.main, "quan_parameter", None) is not None
        return packed and op.output_indexes[0] not in self.layers and not has(op.type, Trait.TRANSPOSED)

    def _tell_apart(self, grids: dict[int, Grid], op: Op) -> None:
        """Pooling on one grid would run in int8, where averages round down and x86 gets maxima wrong."""
        source, target = op.input_indexes[0], op.output_indexes[0]
        if source not in grids or (old := grids.get(target)) is None or old.scale != grids[source].scale:
            return
        group = [tensor for tensor in grids if self._sets.find(tensor) == self._sets.find(target)]
        new = replace(old, scale=float(np.float32(old.scale * (1 - 2**-10))))
        grids.update(dict.fromkeys([target] if source in group else group, new))

    def copied(self, op: Op) -> list[int]:
        """The tensors whose codes the op passes on."""
        if has(op.type, Trait.VIEW):
            return [op.input_indexes[i] for i in data_inputs(op) if i < len(op.input_indexes)]
        return [op.input_indexes[0]] if op.type in _RESIZES or self._layer_before(op) is not None else []

    def _layer_before(self, op: Op) -> int | None:
        """If ``op`` is a ReLU that alone reads a layer's result, that result: one rounding serves both."""
        if op.type != OpType.ReLU or getattr(op.main, "slope", 0) != 0:
            return None
        while self.readers[tensor := op.input_indexes[0]] == 1 and tensor in self.writers:
            if tensor in self.layers:
                return tensor
            if not has((op := self.writers[tensor]).type, Trait.VIEW) or len(self.copied(op)) != 1:
                break
        return None

    def _declare(self, start: int) -> None:
        pending = [start]
        for tensor in pending:
            if tensor in self._declared:
                continue
            self._declared[tensor] = None
            sources = self.copied(self.writers[tensor]) if tensor in self.writers else []
            pending += sources
            # A ReLU6 cannot share its grid with larger numbers.
            self._sets.join(
                [tensor, *(x for x in sources if (x in self._capped) == (tensor in self._capped))]
            )

    def _stop_spreading(self) -> bool:
        """Give both sides of an op a grid of their own, where it would hand one on. Say if any was new."""
        known, count = self._spread(dict.fromkeys(self._declared, Grid())), len(self._declared)
        for op in self.ops:
            sides = (*op.input_indexes[:1], op.output_indexes[0])
            if (
                has(op.type, Trait.SHARES_GRID)
                and op.type not in _RESIZES
                and not known.keys().isdisjoint(sides)
            ):
                for tensor in sides:
                    self._declare(tensor)
        return len(self._declared) > count

    def _spread(self, declared: Mapping[int, Grid]) -> dict[int, Grid]:
        return Plan(self.network.net.oplists, declared, self.outputs).grids

    def _groups(self) -> list[Group]:
        groups: dict[int, Group] = defaultdict(Group)
        # A ReLU discards the negative numbers before it, so the grid need not cover those.
        discarded = {self._layer_before(op) for op in self.ops}
        covered: set[int | None] = set(discarded)
        inputs = [tensor for tensor in self._declared if tensor not in self.writers]
        for tensor in [*inputs, *(tensor for tensor in self.writers if tensor in self._declared)]:
            group, op = groups[self._sets.find(tensor)], self.writers.get(tensor, Op())
            group.tensors.append(tensor)
            group.capped |= tensor in self._capped
            copied = self.copied(op) if op.type != OpType.ReLU else []
            if copied and all(x in covered and self._sets.find(x) == self._sets.find(tensor) for x in copied):
                covered.add(tensor)
            elif tensor in self.network.nodes and tensor not in discarded:
                covered.add(tensor)
                group.sources.append(tensor)
        return [group for group in groups.values() if group.sources]


def _with_grids(op: Op, grids: Mapping[int, Grid]) -> Op:
    """A layer that repeats its grids in its own record, where some of MNN's back ends look for them."""
    source, target = grids.get(op.input_indexes[0]), grids.get(op.output_indexes[0])
    if source is None or target is None:
        return op
    quan = replace(op.main.quan_parameter, scale_in=source.scale, scale_out=target.scale)
    fixed = QuantizedFloatParam(zero_point=int(source.zero), output_zero_point=int(target.zero))
    return replace(op, main=replace(op.main, quan_parameter=quan, symmetric_quan=fixed))
