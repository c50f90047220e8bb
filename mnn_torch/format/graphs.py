"""Walking a network's graphs, and the checks that a whole network must pass."""

from collections.abc import Iterator

from .decode import Encoding, check_sparsity, weight_count
from .errors import MNNError, printable
from .schema import Convolution2D, Net, Op, OpType, TensorDescribe


def all_ops(net: Net) -> Iterator[Op]:
    """The ops of the main graph, then those of each subgraph."""
    yield from net.oplists
    for graph in net.subgraphs:
        yield from graph.nodes


def label(op: Op) -> str:
    """The op as a message names it."""
    return f"{OpType(op.type).name} '{printable(op.name)}'"


def check_graphs(net: Net) -> None:
    """Refuse a network without ops, or with an id that names no tensor."""
    if not net.oplists:
        raise MNNError("it has no ops, so it is corrupt or not an MNN model")
    _check_ids(net.oplists, net.extra_tensor_describe, len(net.tensor_name), "")
    for graph in net.subgraphs:
        where = f" in subgraph '{printable(graph.name)}'"
        _check_ids(graph.nodes, graph.extra_tensor_describe, len(graph.tensors), where)
        for index in (*graph.inputs, *graph.outputs):
            if not 0 <= index < len(graph.tensors):
                raise _bad_id(index, len(graph.tensors), f"an input or output{where}")


def check_weight_total(net: Net, stored_bytes: int) -> None:
    """Refuse sparse layers that pass the limit one by one but not together."""
    total = 0
    for op in all_ops(net):
        if isinstance(op.main, Convolution2D) and (quan := op.main.quan_parameter) is not None:
            try:
                total += weight_count(op.main) if quan.weight_size or quan.type == Encoding.SPARSE else 0
            except MNNError as error:
                raise MNNError(f"{label(op)}: {error}") from None
    check_sparsity(total, stored_bytes)


def _check_ids(ops: list[Op], descriptions: list[TensorDescribe], tensors: int, where: str) -> None:
    for description in descriptions:
        if not 0 <= description.index < tensors:
            raise _bad_id(description.index, tensors, f"a tensor description{where}")
    for op in ops:
        for index in (*op.input_indexes, *op.output_indexes):
            if not 0 <= index < tensors:
                raise _bad_id(index, tensors, label(op) + where)


def _bad_id(index: int, tensors: int, user: str) -> MNNError:
    return MNNError(f"bad tensor id: {user} uses tensor {index}, but the graph has {tensors:,} tensors")
