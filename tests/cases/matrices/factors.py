import numpy as np

from mnn_torch.format.schema import BinaryOpOperation as Binary
from mnn_torch.format.schema import MatMul, OpType, UnaryOp, UnaryOpOperation
from tests.cases.case import Case, const, floats, ints, variant
from tests.cases.movement.shapes import binary

X, LARGER = floats(2, 4, 5), floats(3, 7, 6)


def unsigned_svd(graph, x):
    """The signs of a pair of singular vectors are arbitrary."""
    w, *vectors = graph.op(OpType.Svd, None, x, outputs=3)
    return [w, *(graph.op(OpType.UnaryOp, UnaryOp(op_type=UnaryOpOperation.SQUARE), v) for v in vectors)]


def multiplied_svd(graph, x):
    w, u, vt = graph.op(OpType.Svd, None, x, outputs=3)
    return graph.op(OpType.MatMul, MatMul(), binary(graph, Binary.MUL, u, w), vt)


CASES = [
    Case(OpType.MatrixBandPart, None, [X, const(1), const(2)], resized=[LARGER]),
    variant(OpType.MatrixBandPart, "given", None, [X, -1, 0], resized=[LARGER, 0, -1]),
    Case(OpType.EyeLike, None, [X, const([-1])], resized=[LARGER], no_gradient=True),
    variant(OpType.EyeLike, "ints", None, [ints(3, 4)]),
    Case(OpType.Det, None, [floats(2, 3, 3)], resized=[floats(4, 3, 3)]),
    variant(OpType.Det, "matrix", None, [floats(5, 5)], tolerance=1e-4),
    Case(OpType.Svd, unsigned_svd, [floats(4, 4)], gaps={"onnx": "ONNX has no SVD"}),
    *(
        variant(OpType.Svd, label, multiplied_svd, [floats(*shape)], reference=np.copy)
        for label, shape in {"tall": (5, 3), "wide": (2, 4)}.items()
    ),
]
