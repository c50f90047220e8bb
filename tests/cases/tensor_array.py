"""Tensor arrays, alone and carried through loops."""

import numpy as np

from mnn_torch.format.schema import DataFormat, OpType, StringVec, TensorArray, WhileParam
from tests.cases.case import UNTRACEABLE, Case, const, floats, given
from tests.support.subgraphs import binary, size_of, subgraph, unary


def step(graph, kind, *inputs, **fields):
    """An op on an array, which is its last input and also its handle."""
    return graph.op(OpType[f"TensorArray{kind}"], TensorArray(**fields), inputs[-1], *inputs)


def create(graph, size, **fields):
    options = {"outputs": 2, "default_dimention_format": DataFormat.NCHW}
    return graph.op(OpType.TensorArray, TensorArray(**fields), size, **options)[1]


def split(graph, x, lengths, **fields):
    return step(graph, "Split", x, lengths, create(graph, graph.const(0), dynamic_size=True), **fields)


def write_and_read(graph, x, y):
    array = create(graph, graph.const(3), identical_element_shapes=True)
    array = step(graph, "Write", graph.const(2), y, step(graph, "Write", graph.const(0), x, array))
    gathered = step(graph, "Gather", graph.const([2, 1, 0]), array, element_shape=(-1, 3))
    return step(graph, "Read", graph.const(2), array), gathered, step(graph, "Size", array)


def scatter(graph, x, indices):
    array = step(graph, "Scatter", indices, x, create(graph, graph.const(3), identical_element_shapes=True))
    return step(graph, "Gather", graph.const([0, 1, 2]), array, element_shape=(-1,))


def edit(graph, x, y):
    array = split(graph, x, graph.const([1, 3, 2]), axis=1)
    array = step(graph, "Erase", graph.const(0), step(graph, "Insert", graph.const(-1), y, array))
    return step(graph, "Concat", array, axis=1), step(graph, "Read", graph.const(1), array)


def restack(graph, x, length, keepdims=False):
    array = split(graph, x, length, axis=-1, keepdims=keepdims)
    return step(graph, "Concat", array, axis=1, new_axis=not keepdims)


def read_at(graph, x, index):
    return step(graph, "Read", index, split(graph, x, graph.const([2]), axis=0))


def appended(graph, x):
    """ONNX's way to collect results: a sequence that each step inserts into."""

    def body(g):
        y = unary(g, "SIN", "y")
        return [g.const(1), y, step(g, "Insert", step(g, "Size", "list"), y, "list")]

    subgraph(graph, "body", {"step": "int32", "go": "int32", "y": "float32", "list": "float32"}, body)
    inputs = graph.const(3), graph.const(1), x, create(graph, graph.const(0), dynamic_size=True)
    array = graph.op(OpType.While, WhileParam(body_graph="body"), *inputs, outputs=2)[1]
    return step(graph, "Concat", array, axis=0, new_axis=True)


def dynamic_rnn(graph, x):
    """TensorFlow's way to run over time: unstack into one array, and write each step to another."""

    def body(g):
        h = unary(g, "TANH", binary(g, "ADD", "h", step(g, "Read", "i", "rows")))
        return [binary(g, "ADD", "i", g.const(1)), h, step(g, "Write", "i", h, "results")]

    subgraph(graph, "cond", {"i": "int32", "n": "int32"}, lambda g: [binary(g, "LESS", "i", "n")])
    ports = {"i": "int32", "h": "float32", "results": "float32", "rows": "float32"}
    updated = subgraph(graph, "body", ports, body)
    table = WhileParam(
        cond_graph="cond",
        body_graph="body",
        aliases_inputs=[StringVec(data=[name]) for name in (*ports, "n")],
        aliases_updates=[StringVec(data=list(pair)) for pair in zip(updated, ports, strict=False)],
        aliases_outputs=[updated[2]],
    )
    count = size_of(graph, x, 0)
    every = graph.op(OpType.Range, None, graph.const(0), count, graph.const(1))
    rows, results = (create(graph, count, identical_element_shapes=True) for _ in range(2))
    inputs = graph.const(0), graph.const(np.zeros(3)), results, step(graph, "Scatter", every, x, rows), count
    return step(graph, "Gather", every, graph.op(OpType.While, table, *inputs), element_shape=(-1,))


def pair(rows):
    return [floats(rows, 3), floats(rows, 3, seed=1)]


def dynamic_rnn_reference(x):
    states = [np.zeros(3)]
    for row in x:
        states.append(np.tanh(states[-1] + row))
    return np.stack(states[1:])


CASES = [
    Case(OpType.TensorArrayWrite, write_and_read, pair(2), resized=pair(4)),
    Case(OpType.TensorArrayScatter, scatter, [floats(3, 4), const([2, 0, 1])], resized=[floats(3, 2)]),
    Case(
        OpType.TensorArrayScatter,
        scatter,
        [floats(3, 4), given([1, 2, 0])],
        label="given",
        data_dependent=True,
        gaps=UNTRACEABLE,
    ),
    Case(OpType.TensorArrayInsert, edit, [floats(2, 6), floats(2, 4)], resized=[floats(3, 6), floats(3, 2)]),
    Case(OpType.TensorArraySplit, restack, [floats(2, 3, 4), const([1])], resized=[floats(5, 2, 4)]),
    Case(
        OpType.TensorArraySplit,
        lambda graph, *names: restack(graph, *names, keepdims=True),
        [floats(2, 3, 4), given([2])],
        label="keepdims",
        resized=[floats(2, 3, 6), [3]],
        parity_only=True,
    ),
    Case(
        OpType.TensorArrayRead, read_at, [floats(5, 3), given(2)], resized=[floats(7, 2), 1], parity_only=True
    ),
    Case(
        OpType.TensorArrayRead,
        read_at,
        [floats(5, 3), const(-1)],
        label="negative",
        reference=lambda x, _: x[4:],
        parity_only=True,
    ),
    Case(OpType.TensorArrayInsert, appended, [floats(2, 3)], label="in_loop", resized=[floats(4, 5)]),
    Case(OpType.TensorArrayGather, dynamic_rnn, [floats(4, 3)], label="in_loop"),
    Case(
        OpType.TensorArrayGather,
        dynamic_rnn,
        [floats(2, 3)],
        label="long_loop",
        resized=[floats(300, 3)],
        reference=dynamic_rnn_reference,
        parity_only=True,
    ),
]
