"""Building subgraphs by hand."""

from mnn_torch.format.schema import (
    BinaryOp,
    BinaryOpOperation,
    DataFormat,
    OpType,
    SubGraphProto,
    UnaryOp,
    UnaryOpOperation,
)
from tests.support.graphs import Graph


def subgraph(outer, name, inputs, build):
    """Add a subgraph with these input names and dtypes. ``build(graph)`` adds ops and returns the outputs."""
    graph = Graph()
    graph.fields = outer.fields
    for port, dtype in inputs.items():
        graph.input(port, (), dtype=dtype)
    outputs = build(graph)
    ids = [tuple(map(graph.tensors.index, names)) for names in (inputs, outputs)]
    proto = SubGraphProto(name=name, inputs=ids[0], outputs=ids[1], tensors=graph.tensors, nodes=graph.ops)
    outer.fields.setdefault("subgraphs", []).append(proto)
    return outputs


def unary(graph, operation, x):
    return graph.op(OpType.UnaryOp, UnaryOp(op_type=UnaryOpOperation[operation]), x)


def binary(graph, operation, x, y):
    return graph.op(OpType.BinaryOp, BinaryOp(op_type=BinaryOpOperation[operation]), x, y)


def size_of(graph, x, axis):
    shape = graph.op(OpType.Shape, None, x, default_dimention_format=DataFormat.NCHW)
    return graph.op(OpType.GatherV2, None, shape, graph.const(axis))
