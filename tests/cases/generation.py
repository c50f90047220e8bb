from mnn_torch.format.schema import BinaryOpOperation as Binary
from mnn_torch.format.schema import DataType, OpType, RandomUniform
from tests.cases.case import Case, const, floats, variant
from tests.cases.movement.shapes import binary, shape_of

X, LARGER = floats(2, 3, 5), floats(3, 41, 67)
OPS = OpType.RandomUniform, OpType.RandomNormal


def noise(op, **fields):
    table = RandomUniform(low=-1, high=2.5, **fields)
    return lambda graph, x: graph.op(op, table, shape_of(graph, x))


def add_noise(op):
    return lambda graph, x: binary(graph, Binary.ADD, x, noise(op)(graph, x))


CASES = [
    Case(OpType.LinSpace, None, [-1.5, 2.0, const(7)]),
    *(variant(OpType.LinSpace, f"count{count}", None, [3.0, 1.0, const(count)]) for count in (1, 2)),
    *(Case(op, add_noise(op), [X], resized=[LARGER]) for op in OPS),
    *(variant(op, "seeded", noise(op, seed=42), [X], resized=[LARGER]) for op in OPS),
    variant(OpType.RandomUniform, "ints", noise(OpType.RandomUniform, type=DataType.DT_INT32), [X]),
]
