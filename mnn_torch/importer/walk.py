"""Walking a graph of the file and lowering its ops in order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..format.errors import MNNError, printable
from ..format.schema import IfParam, Net, Op, OpType, WhileParam
from . import static
from .builder import Builder
from .learning.lowering import rebuilt_weight
from .learning.rebuilt import find_chains
from .lowerings import tensor_array  # The package fills the registry.
from .quantized.dispatch import Dispatch
from .registry import is_supported, kind_name, lowering_for
from .values import Value


class LoweringError(MNNError):
    """An op could not be imported. The cause is chained."""


class Walk:
    """Lowers ops into a builder, and keeps the current value of each tensor id."""

    def __init__(
        self, b: Builder, ops: Sequence[Op], tensors: Sequence[str], values: Mapping[int, Value]
    ) -> None:
        self.described = {} if b.graph_name else static.descriptions(b.context.net)
        self.b, self.ops, self.tensors = b, static.explicit_ops(ops, self.described), tensors
        self.values = {i: static.pin_input(b, x, self.described.get(i)) for i, x in values.items()}
        for tensor, x in self.values.items():
            b.label(x, tensors[tensor])
        self.dispatch = Dispatch(b, self.ops, tensors)
        self.chains = find_chains(b.uses)
        self.lowered: dict[int, tuple[list[Value], list[Value]]] = {}
        """The inputs and outputs of each op so far, by position."""
        # Minted for every op, so that a layer's name does not depend on the outputs asked for.
        self.names = [b.names.mint(layer_name(op, tensors), op.type.name.lower()) for op in ops]

    def run(self, wanted: Iterable[int]) -> list[Value]:
        """Lower the ops that the ``wanted`` tensors need, and return those tensors."""
        wanted = list(wanted)
        for index in needed_ops(self.ops, wanted):
            self.lower(index)
        return [self.value(tensor) for tensor in wanted]

    def lower(self, index: int) -> None:
        """Lower one op. An op may write a tensor that it reads: later readers see the new value."""
        op, b = self.ops[index], self.b
        if op.type == OpType.Input:
            return
        b.op, b.op_index, b.name, b.in_op = op, index, self.names[index], True
        try:
            lowering = lowering_for(op)
            if lowering is None:
                raise ValueError("this op type is not supported")
            inputs = [self.value(tensor) for tensor in op.input_indexes]
            inputs = static.conform_inputs(b, tensor_array.operands_for(b, inputs), self.described)
            results = self.dispatch.lower(lowering, op, inputs)
            if len(results) < len(op.output_indexes):
                raise ValueError(
                    f"it gives {len(results)} outputs, but the file lists {len(op.output_indexes)}"
                )
            if chain := self.chains.get(index):
                results = [rebuilt_weight(b, chain, results[0], self.names, self.lowered) or results[0]]
            results = static.conform_outputs(b, results, self.described)
        except Exception as error:
            cause = " ".join(str(error).split()) or type(error).__name__
            name = printable(layer_name(op, self.tensors))
            raise LoweringError(f"{kind_name(op)} layer '{name}': {cause}") from error
        self.lowered[index] = inputs, results
        for tensor, x in zip(op.output_indexes, results, strict=False):
            self.values[tensor] = x
            b.label(x, self.tensors[tensor])
        b.in_op = False

    def value(self, tensor: int) -> Value:
        if tensor not in self.values:
            raise MNNError(f"tensor '{printable(self.tensors[tensor])}' is read before any op writes it")
        return self.values[tensor]


def layer_name(op: Op, tensors: Sequence[str]) -> str:
    """The op's name in the file or, without one, its first output's."""
    return op.name or next((tensors[index] for index in op.output_indexes), "")


def needed_ops(ops: Sequence[Op], wanted: Iterable[int]) -> list[int]:
    """The positions of the ops that the ``wanted`` tensors depend on, in order."""
    live, needed = set(wanted), []
    for index in reversed(range(len(ops))):
        if not live.isdisjoint(ops[index].output_indexes):
            live.update(ops[index].input_indexes)
            needed.append(index)
    return needed[::-1]


def unsupported_ops(net: Net, positions: Iterable[int]) -> dict[str, list[str]]:
    """The layers with no lowering, by op type, among these ops of the main graph and in their subgraphs."""
    subgraphs = {graph.name: graph for graph in net.subgraphs}
    pending = [(net.oplists[index], net.tensor_name) for index in positions]
    found = defaultdict(list)
    for op, tensors in pending:
        if not is_supported(op):
            found[kind_name(op)].append(layer_name(op, tensors))
        for name in subgraph_names(op):
            if graph := subgraphs.pop(name, None):
                pending += [(node, graph.tensors) for node in graph.nodes]
    return dict(found)


def subgraph_names(op: Op) -> Iterator[str]:
    if isinstance(op.main, WhileParam):
        yield from (op.main.cond_graph, op.main.body_graph)
    elif isinstance(op.main, IfParam):
        yield from (op.main.then_graph, op.main.else_graph)
