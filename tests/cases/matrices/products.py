import numpy as np

from mnn_torch.format.schema import BatchMatMulParam, InnerProduct, MatMul, OpType
from tests.cases.case import Case, const, floats

DENSE = InnerProduct(output_count=5, bias_term=1, weight=floats(30, seed=1), bias=floats(5, seed=2))


def matmul(label, *operands, a=False, b=False, full=False, **options):
    table = MatMul(transpose_a=a, transpose_b=b)
    return Case(OpType.MatMul, table, list(operands), label=label, parity_only=not full, **options)


def dense(x):
    return x.reshape(len(x), -1) @ DENSE.weight.reshape(5, 6).T + DENSE.bias


CASES = [
    matmul(
        "weights",
        floats(2, 3, 4),
        const(floats(5, 4)),
        const(floats(5)),
        b=True,
        full=True,
        resized=[floats(3, 6, 4)],
    ),
    matmul("plain", floats(3, 4), floats(4, 5)),
    matmul("transposed", floats(4, 3), floats(5, 4), a=True, b=True),
    matmul("broadcast", floats(2, 1, 3, 4), floats(6, 4, 5)),
    matmul("vector-first", floats(4), floats(2, 4, 5)),
    matmul("vector-last", floats(2, 3, 4), floats(4)),
    matmul("vector-transposed", floats(3, 4), floats(4), b=True, reference=np.matmul),
    Case(
        OpType.BatchMatMul,
        BatchMatMulParam(adj_x=True),
        [floats(2, 4, 3), floats(2, 4, 5)],
        resized=[floats(3, 6, 2), floats(3, 6, 7)],
    ),
    Case(
        OpType.BatchMatMul,
        BatchMatMulParam(adj_y=True),
        [floats(2, 3, 4), floats(5, 4)],
        label="adj-y",
        parity_only=True,
    ),
    Case(OpType.InnerProduct, DENSE, [floats(1, 6)], label="one-row", parity_only=True),
    # MNN adds the bias to the first row alone, and whatever is in memory to the others.
    Case(OpType.InnerProduct, DENSE, [floats(2, 3, 2)], resized=[floats(4, 3, 2)], reference=dense),
]
