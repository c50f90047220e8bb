"""Bytes to records, for files from every release of MNN.

Files carry no schema version, and MNN reads them all with its newest schema. Where a slot or a number
has changed its meaning, the bytes themselves tell which is meant.
"""

from typing import Any

from .buffer import Reader, T
from .errors import MNNError
from .graphs import all_ops
from .schema import (
    BatchNorm,
    Blob,
    ExtraInfo,
    Net,
    Op,
    OpType,
    Plugin,
    QuantizedMatMul,
    QuantizedRelu,
    QuantizedRelu6,
    RandomUniform,
    RegionCommand,
    Relu6,
    RNNParam,
    Table,
    TensorDescribe,
    UnknownParameter,
)
from .slots import Slot, scalar, slots

_OP_TYPE_SLOT = next(slot.number for slot in slots(Op) if slot.name == "type")
_FORMER_TABLES = {
    OpType.RasterAndInterpolate: QuantizedMatMul,
    OpType.Texture: QuantizedRelu,
    OpType.RasterDiff: QuantizedRelu6,
    OpType.Identity: Relu6,
}
_LINEAR_QUANTIZERS = {95: OpType.DynamicQuant, 96: OpType.Stft}
"""QuantizeLinear and DequantizeLinear of 2.8.0: the number of each one's table and of the op."""
_POOL_INT8 = 516
_FIRST_GRU_WEIGHTS = [
    f"{direction}_{part}_{kind}"
    for direction in ("fw", "bw")
    for part in ("gate", "candidate")
    for kind in ("weight", "bias")
]


def read(data: bytes | bytearray | memoryview) -> Net:
    """Parse a model. Arrays in the result are read-only views of ``data``.

    This is the container alone; :func:`open_model` also checks the graph and loads side files.
    """
    reader = _AnyRelease(data)
    net = reader.table(Net, reader.follow(0), 0)
    for op in all_ops(net):
        op.type = _meant_type(op, versioned=net.extra_info is not None)
    if reader.unknown:
        _blame_writers(net.oplists, net.extra_tensor_describe)
        for graph in net.subgraphs:
            _blame_writers(graph.nodes, graph.extra_tensor_describe)
    return net


def _blame_writers(ops: list[Op], descriptions: list[TensorDescribe]) -> None:
    """A tensor's description, such as its int8 scale, is part of what the op that writes it means."""
    unknown = {item.index: item.unknown_fields for item in descriptions if item.unknown_fields}
    for op in ops:
        for index in unknown.keys() & op.output_indexes:
            op.unknown_fields += unknown[index]


def _meant_type(op: Op, versioned: bool) -> OpType:
    p = op.main
    if op.type == OpType.InstanceNorm and len(op.input_indexes) == 1:
        # Before 0.2.1.6 this number was BatchNorm, which with three inputs already meant InstanceNorm.
        return OpType.BatchNorm if isinstance(p, BatchNorm) and len(p.var_data) else op.type
    if op.type == OpType.ConvTranspose3D and p is None:
        return OpType.ZeroGrad
    retired = (
        op.type == _POOL_INT8
        or _FORMER_TABLES.get(op.type) is type(p)
        # Relu6Grad took two tensors to one, and often had no table.
        or (op.type == OpType.Identity and not versioned and len(op.input_indexes) > len(op.output_indexes))
        or (isinstance(p, UnknownParameter) and _LINEAR_QUANTIZERS.get(p.number) == op.type)
    )
    return OpType(-op.type) if retired else op.type


class _AnyRelease(Reader):
    """Also reads the tables whose layout has changed."""

    def parameter(self, op: int, number: int, at: int, depth: int) -> Table | UnknownParameter | None:
        if number in _LINEAR_QUANTIZERS and self.number(op, _OP_TYPE_SLOT, "i") == _LINEAR_QUANTIZERS[number]:
            return UnknownParameter(number)
        p = super().parameter(op, number, at, depth)
        if isinstance(p, RandomUniform) and 0 < p.low < 1e-43:
            p.low = 0.0  # Before 1.1.7 the slot held a DataType, whose bits make a denormal.
        return p

    def table(self, table: type[T], at: int, depth: int) -> T:
        if table is RNNParam and self.is_first_gru(at):
            return table(**self.first_gru(at, depth))
        if table is Plugin and not self.has_attributes(at):
            name = self.child(at, 0)
            return table(**{"type": self.string(name) if name else ""})
        return super().table(table, at, depth)

    def value(self, slot: Slot, at: int, depth: int) -> Any:
        if slot.name == "init_command" and self.is_table(at) and not self.first_table(at):
            return [self.table(RegionCommand, at, depth)]  # One command, not a vector, before 2.3.0.
        if slot.element is ExtraInfo and self.first_table(self.child(at, 1)) and not self.is_text(at, 1):
            return None  # GPU kernels before 1.2.0, which mean nothing on a CPU.
        return super().value(slot, at, depth)

    def is_first_gru(self, at: int) -> bool:
        """Before 1.1.6 the weights took slots 3 to 6 or 3 to 10. Now they take 4 to 8 or 4 to 13."""
        offsets = self.offsets(self.vtable(at), 14)
        return [number for number in range(3, 14) if offsets[number]] in ([*range(3, 7)], [*range(3, 11)])

    def first_gru(self, at: int, depth: int) -> dict[str, Any]:
        self.count(RNNParam, depth)
        blobs = {name: self.child(at, number) for number, name in enumerate(_FIRST_GRU_WEIGHTS, 3)}
        return {
            "num_units": self.number(at, 0, "i"),
            "is_bidirectional_rnn": bool(self.number(at, 1, "?")),
            "keep_all_outputs": bool(self.number(at, 2, "?")),
            **{name: self.table(Blob, blob, depth + 1) for name, blob in blobs.items() if blob},
        }

    def has_attributes(self, plugin: int) -> bool:
        """Before 0.2.2.3 a plugin held a network or blobs where it now has keyed attributes."""
        attribute = self.first_table(self.child(plugin, 1))
        return bool(attribute) and self.is_text(attribute, 3)

    def field(self, at: int, number: int) -> int:
        """Where the table at ``at`` keeps a slot, or 0."""
        offset = self.offsets(self.vtable(at), number + 1)[number]
        return offset and at + offset

    def number(self, at: int, number: int, code: str) -> int:
        if not (field := self.field(at, number)):
            return 0
        self.check(field, scalar(code).size)
        return int(scalar(code).unpack_from(self.data, field)[0])

    def child(self, at: int, number: int) -> int:
        """Where a slot of the table at ``at`` points, or 0."""
        field = self.field(at, number)
        return field and self.follow(field)

    def is_text(self, at: int, number: int) -> bool:
        try:
            return bool(text := self.child(at, number)) and self.string(text).isprintable()
        except MNNError:
            return False

    def first_table(self, at: int) -> int:
        """Where the first element is if ``at`` starts like a vector of tables, or else 0."""
        try:
            self.check(at, 4)
            length = scalar("I").unpack_from(self.data, at)[0] if at else 0
            self.check(at + 4, 4 * length)
            elements = [self.follow(at + 4 + 4 * i) for i in range(min(length, 4))]
        except MNNError:
            return 0
        return elements[0] if elements and all(map(self.is_table, elements)) else 0

    def is_table(self, at: int) -> bool:
        """Whether ``at`` leads to a vtable that is consistent with it."""
        try:
            vtable = self.vtable(at)
            offsets = self.offsets(vtable, 16)
        except MNNError:
            return False
        length, size = scalar("2H").unpack_from(self.data, vtable)
        apart = vtable + length <= at or at + size <= vtable
        return apart and at % 4 == vtable % 2 == 0 and max(offsets) < size and 4 <= size <= self.size - at
