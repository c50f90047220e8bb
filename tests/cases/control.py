"""If, both kinds of While, and MoE."""

import numpy as np

from mnn_torch.format.schema import (
    Attribute,
    Axis,
    Extra,
    IfParam,
    MatMul,
    OpType,
    ReductionParam,
    ReductionType,
    StringVec,
    WhileParam,
)
from tests.cases.case import Case, const, floats, given
from tests.support.subgraphs import binary, size_of, subgraph, unary

WEIGHT = floats(3, seed=7)


def branch(graph, condition, x, named=True):
    def then(g):
        return [binary(g, "MUL", unary(g, "TANH", "a"), g.const(WEIGHT)), unary(g, "NEG", "a")]

    def otherwise(g):
        return [unary(g, "SIN", "b"), unary(g, "SQUARE", "b")]

    sides = (
        subgraph(graph, "then", {"a": "float32"}, then),
        subgraph(graph, "else", {"b": "float32"}, otherwise),
    )
    outputs = [StringVec(data=[sides[0][i], sides[1][1 - i]]) for i in range(2)] if named else []
    inputs = [StringVec(), StringVec(data=["a", "b"])]
    table = IfParam(then_graph="then", else_graph="else", aliases_inputs=inputs, aliases_outputs=outputs)
    return graph.op(OpType.If, table, condition, x, outputs=2)


def total(g, x):
    return g.op(OpType.Reduction, ReductionParam(operation=ReductionType.SUM), x)


def if_data(graph, x):
    return branch(graph, binary(graph, "GREATER", total(graph, x), graph.const(0.0)), x)


def if_size(graph, x):
    return branch(graph, binary(graph, "GREATER", size_of(graph, x, 0), graph.const(1)), x)


def loop(graph, limit, x, *, until=None, scans=True, grows=False):
    """h = tanh(h * weight + x[step]), while the sum of the squares of h is below ``until``."""

    def body(g):
        row = g.op(OpType.GatherV2, None, "x", "step")
        h = unary(g, "TANH", binary(g, "ADD", binary(g, "MUL", "h", g.const(WEIGHT)), row))
        go = g.op(OpType.Identity, None, "go")
        if until:
            go = binary(g, "LESS", total(g, unary(g, "SQUARE", h)), g.const(until))
        return [go, h, g.op(OpType.Identity, None, "x"), *[unary(g, "NEG", h)] * scans]

    subgraph(graph, "body", {"step": "int32", "go": "int32", "h": "float32", "x": "float32"}, body)
    start = graph.const(0.5 if grows else np.full(3, 0.5))
    inputs = limit, graph.const(1), start, x
    last, _, *rows = graph.op(OpType.While, WhileParam(body_graph="body"), *inputs, outputs=2 + scans)
    return [last, *rows]


def over_rows(**options):
    return lambda graph, x: loop(graph, size_of(graph, x, 0), x, **options)


def growing(graph, x):
    def body(g):
        return [g.const(1), g.op(OpType.Concat, Axis(axis=0), "y", unary(g, "SIN", "y"))]

    subgraph(graph, "body", {"step": "int32", "go": "int32", "y": "float32"}, body)
    return graph.op(OpType.While, WhileParam(body_graph="body"), graph.const(3), graph.const(1), x)


def nested(graph, x):
    def body(g):
        odd = binary(g, "MOD", "step", g.const(2))
        return [g.const(1), binary(g, "ADD", *branch(g, odd, "y"))]

    subgraph(graph, "body", {"step": "int32", "go": "int32", "y": "float32"}, body)
    return graph.op(OpType.While, WhileParam(body_graph="body"), graph.const(3), graph.const(1), x)


def conditional(graph, x, by_data=False):
    """TensorFlow's form: y = y * weight + x, for as many steps as x has rows or until y is large."""

    def cond(g):
        if by_data:
            return [binary(g, "LESS", total(g, unary(g, "SQUARE", "cond_y")), g.const(200.0))]
        return [binary(g, "LESS", "cond_i", "n")]

    def body(g):
        y = binary(g, "ADD", binary(g, "MUL", "y", g.const(WEIGHT + 2)), "x")
        return [binary(g, "ADD", "i", g.const(1)), y]

    ports = {"cond_y": "float32"} if by_data else {"cond_i": "int32", "n": "int32"}
    subgraph(graph, "cond", ports, cond)
    i, y = subgraph(graph, "body", {"i": "int32", "y": "float32", "x": "float32"}, body)
    table = WhileParam(
        cond_graph="cond",
        body_graph="body",
        aliases_inputs=[StringVec(data=d) for d in (["i", "cond_i"], ["y", "cond_y", "x"], ["n"])],
        aliases_updates=[StringVec(data=d) for d in ([i, "i"], [y, "y"], [y, "cond_y"], [i, "cond_i"])],
        aliases_outputs=[i, y],
    )
    return graph.op(OpType.While, table, graph.const(0), x, size_of(graph, x, 0), outputs=2)


def experts(graph, x, weights, chosen):
    for i in range(3):

        def expert(g, i=i):
            return [unary(g, "TANH", g.op(OpType.MatMul, MatMul(), "x", g.const(floats(5, 5, seed=i))))]

        subgraph(graph, f"/expert/2_{i}", {"x": "float32"}, expert)
    settings = {"num_experts": 3, "top_k": 2, "layer_id": 2}
    table = Extra(attr=[Attribute(key=key, i=value) for key, value in settings.items()])
    return graph.op(OpType.MoE, table, x, weights, chosen)


def rows(count):
    return floats(count, 3)


POSITIVE = floats(2, 3, low=0.1)
READS_DATA = {"data_dependent": True}
CHOSEN = np.array([[0, 2], [2, 0], [2, 1], [0, 2]])

CASES = [
    Case(OpType.If, if_data, [POSITIVE], label="data", resized=[-floats(4, 3, low=0.1)], **READS_DATA),
    Case(OpType.If, if_size, [rows(2)], label="size", resized=[rows(5)]),
    Case(OpType.If, if_size, [rows(2)], label="other_size", resized=[rows(1)], parity_only=True),
    Case(OpType.If, branch, [const(0), rows(2)], label="constant", parity_only=True),
    Case(
        OpType.If,
        lambda graph, *names: branch(graph, *names, named=False),
        [given(1), rows(2)],
        label="by_position",
        resized=[-1, rows(2)],
        parity_only=True,
    ),
    Case(OpType.While, over_rows(), [rows(4)], label="counted", resized=[rows(6)]),
    Case(OpType.While, over_rows(scans=False), [rows(4)], label="no_scan", resized=[rows(6)]),
    Case(OpType.While, over_rows(grows=True), [rows(4)], label="rank_grows", parity_only=True),
    Case(OpType.While, over_rows(until=1.0), [rows(9)], label="stops", resized=[rows(7)], **READS_DATA),
    Case(OpType.While, loop, [given(3), rows(4)], label="given_limit", resized=[2, rows(5)], **READS_DATA),
    Case(
        OpType.While,
        lambda graph, *names: loop(graph, *names, scans=False),
        [given(0), rows(4)],
        label="no_steps",
        parity_only=True,
    ),
    Case(OpType.While, growing, [rows(2)], label="size_grows", resized=[rows(3)]),
    Case(OpType.While, nested, [rows(2)], label="nested", resized=[rows(3)]),
    Case(OpType.While, conditional, [rows(3)], label="conditional"),
    Case(
        OpType.While, conditional, [rows(3)], label="conditional_resized", resized=[rows(5)], parity_only=True
    ),
    Case(
        OpType.While,
        lambda graph, x: conditional(graph, x, by_data=True),
        [POSITIVE],
        label="conditional_data",
        resized=[rows(5)],
        **READS_DATA,
    ),
    Case(
        OpType.MoE,
        experts,
        [floats(4, 5), floats(4, 2), CHOSEN],
        resized=[floats(3, 5), floats(3, 2), CHOSEN[1:]],
    ),
    Case(
        OpType.MoE,
        experts,
        [floats(1, 5), floats(1, 1, 2), CHOSEN[None, :1]],
        label="decode",
        parity_only=True,
    ),
]
