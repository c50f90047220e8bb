"""Who writes and reads each tensor of one graph of a file, and where its elements come from."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from ...format.schema import BinaryOp, Blob, Net, Op, OpType, SubGraphProto
from ...format.schema import BinaryOpOperation as Binary
from ...graph.traits import Trait, has
from .marks import Mark, Marks, place, read_marks

SHIFTS = (Binary.ADD, Binary.SUB)
SCALINGS = (Binary.MUL, Binary.REALDIV, Binary.DIV)

_PREPARING = (OpType.Interp, OpType.Resize, OpType.ImageProcess, OpType.Stft, OpType.Reduction)
_REARRANGING = (OpType.ConvertTensor, OpType.Permute, OpType.Transpose, OpType.BroadcastTo, OpType.Tile)
_MOST_READERS = 256


def operation(op: Op) -> Binary | None:
    """What a BinaryOp computes."""
    is_binary = op.type == OpType.BinaryOp and isinstance(op.main, BinaryOp) and len(op.input_indexes) == 2
    return op.main.op_type if is_binary else None


def other_operand(op: Op, tensor: int) -> int:
    return op.input_indexes[op.input_indexes[0] == tensor]


class Uses:
    """Questions about one graph. Each table is made when it is first needed."""

    def __init__(self, graph: Net | SubGraphProto, marks: Marks) -> None:
        self.name = "" if isinstance(graph, Net) else graph.name
        self.ops: Sequence[Op] = graph.oplists if isinstance(graph, Net) else graph.nodes
        self.tensors = graph.tensor_name if isinstance(graph, Net) else graph.tensors
        self.described = graph.extra_tensor_describe
        self._arguments = () if isinstance(graph, Net) else graph.inputs
        self.declares_outputs = not isinstance(graph, Net) or bool(graph.output_name)
        self._marks = marks

    def marks(self, op: Op) -> frozenset[Mark]:
        return self._marks.get(place(self.name, op), frozenset()) if self._marks else frozenset()

    def name_of(self, op: Op) -> str:
        return op.name or next((self.tensors[i] for i in op.output_indexes), "")

    @cached_property
    def writers(self) -> dict[int, int]:
        """The position of the op that last writes each tensor."""
        return {tensor: position for position, op in enumerate(self.ops) for tensor in op.output_indexes}

    @cached_property
    def readers(self) -> defaultdict[int, list[int]]:
        """The positions of the ops that read each tensor's elements."""
        readers = defaultdict(list)
        for position, op in enumerate(self.ops):
            for tensor in () if has(op.type, Trait.SHAPE_ONLY) else dict.fromkeys(op.input_indexes):
                readers[tensor].append(position)
        return readers

    @cached_property
    def varying(self) -> set[int]:
        """The tensors that depend on the elements of an input."""
        varying = set(self._arguments)
        for op in self.ops:
            # A static model's Raster does not list what it reads.
            starts = not op.input_indexes and not has(op.type, Trait.STORED)
            if starts or not (has(op.type, Trait.SHAPE_ONLY) or varying.isdisjoint(op.input_indexes)):
                varying.update(op.output_indexes)
        return varying

    @cached_property
    def raw(self) -> set[int]:
        """The model's inputs, and what is made of them before the first layer."""
        raw = set[int]()
        for op in () if self.name else self.ops:
            read = [tensor for tensor in op.input_indexes if tensor in self.varying]
            prepares = has(op.type, Trait.ELEMENTWISE | Trait.MOVES) or op.type in _PREPARING
            looks_up = has(op.type, Trait.SELECTS) and op.input_indexes[:1] != tuple(read[:1])
            if op.type == OpType.Input:
                raw.update(() if "inner" in self.marks(op) else op.output_indexes)
            elif read and prepares and not looks_up and raw.issuperset(read):
                raw.update(op.output_indexes)
        return raw

    def writer(self, tensor: int) -> Op:
        """The op that writes ``tensor``, or an empty one."""
        return self.ops[self.writers[tensor]] if tensor in self.writers else Op(type=OpType.Input)

    def stored(self, tensor: int) -> Op | None:
        """The Const that ``tensor`` is, in whatever shape."""
        for _ in range(8):
            op = self.writer(tensor)
            if has(op.type, Trait.STORED) and isinstance(op.main, Blob):
                return op
            if not (_only_rearranges(op) and op.input_indexes):
                break
            tensor = op.input_indexes[0]
        return None

    def consumers(self, op: Op) -> Iterator[tuple[Op, int]]:
        """The ops that compute with the result of ``op``, in whatever shape, and the tensor each reads."""
        pending, left = list(op.output_indexes[:1]), _MOST_READERS
        for tensor in pending:
            for position in self.readers[tensor][:left]:
                reader, left = self.ops[position], left - 1
                if _only_rearranges(reader) and reader.input_indexes[0] == tensor:
                    pending += reader.output_indexes[:1]
                else:
                    yield reader, tensor


def _only_rearranges(op: Op) -> bool:
    return has(op.type, Trait.RESHAPES) or op.type in _REARRANGING


def uses_by_graph(net: Net) -> dict[str, Uses]:
    """By the name of the subgraph, and the main graph under ""."""
    marks = read_marks(net)
    return {graph.name: Uses(graph, marks) for graph in reversed(net.subgraphs)} | {"": Uses(net, marks)}
