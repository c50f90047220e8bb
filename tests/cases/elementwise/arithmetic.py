import numpy as np

from mnn_torch.format.schema import (
    ELU,
    BinaryOp,
    CastParam,
    DataType,
    Eltwise,
    EltwiseType,
    OpType,
    Relu,
    Relu6,
    Selu,
    UnaryOp,
)
from mnn_torch.format.schema import BinaryOpOperation as Binary
from mnn_torch.format.schema import UnaryOpOperation as Unary
from tests.cases.case import Case, const, floats, given, ints

X, Y = floats(2, 3, 4, 5, low=-4, high=4), floats(2, 3, 4, 5, seed=1)
POSITIVE = floats(3, 1, 5, low=0.5, high=2)
WHOLE, DIVISOR = ints(2, 3, 5, low=-20, high=20), np.array([3, -4, 7, -2, 5])
HALVES = np.array([-2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2.5])
RELATIONS = ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "EQUAL", "NOTEQUAL")
SHARED = (
    "ADD",
    "SUB",
    "MUL",
    "REALDIV",
    "MINIMUM",
    "MAXIMUM",
    "FLOORDIV",
    "FLOORMOD",
    "MOD",
    "SquaredDifference",
)
BITWISE = ("BITWISE_AND", "BITWISE_OR", "BITWISE_XOR")
DOMAINS = {
    **dict.fromkeys(("SQRT", "RSQRT", "LOG", "LOG1P", "RECIPROCAL"), POSITIVE),
    **dict.fromkeys(("ASIN", "ACOS", "ATANH", "TAN"), Y * 0.9),
    "ERFINV": Y * 0.9,
    "ACOSH": POSITIVE + 1,
}
# MNN approximates these; the bounds are its error against the exact functions.
APPROXIMATED = {"GELU": 1e-4}
# Torch's own functions, taken as they are: one row stands for them all in the generic tests.
STOCK = {"SIN", "COS", "TAN", "ASIN", "ACOS", "ATAN", "SQRT", "LOG", "NEG", "ABS", "CEIL", "TANH", "SIGMOID"}


def binary(name, x, y, label="", **options):
    return Case(OpType.BinaryOp, BinaryOp(op_type=Binary[name]), [x, y], label=f"{name}{label}", **options)


def unary(name, x, label="", **options):
    return Case(OpType.UnaryOp, UnaryOp(op_type=Unary[name]), [x], label=f"{name}{label}", **options)


def cast(x, name, **options):
    table = CastParam(dst_t=DataType[f"DT_{name}"])
    return Case(OpType.Cast, table, [x], label=f"{np.asarray(x).dtype}-to-{name}", **options)


CASES = [
    *(
        binary(name, X, POSITIVE, parity_only=name in ("SUB", "MUL", "MINIMUM"))
        for name in (*SHARED, "ATAN2")
    ),
    *(
        binary(name, WHOLE, DIVISOR, "-int", parity_only=name not in ("REALDIV", "MOD", "FLOORMOD"))
        for name in SHARED
    ),
    *(binary(name, WHOLE, DIVISOR, parity_only=name != "BITWISE_XOR") for name in BITWISE),
    *(binary(name, np.abs(WHOLE), np.abs(DIVISOR)) for name in ("LEFTSHIFT", "RIGHTSHIFT")),
    *(binary(name, WHOLE % 3, DIVISOR % 3) for name in ("LOGICALOR", "LOGICALXOR")),
    *(binary(name, WHOLE % 5, np.abs(DIVISOR), "-int", parity_only=True) for name in (*RELATIONS, "POW")),
    *(
        binary(name, X.round() + 0, np.abs(Y.round()), no_gradient=True, parity_only=name != "LESS")
        for name in RELATIONS
    ),
    # MNN's x86 wheel compares the floats' bits as integers in these two.
    binary("LESS", X.round(), Y.round(), "-negative", reference=np.less, parity_only=True),
    binary("EQUAL", X.round(), Y.round(), "-signed-zeros", reference=np.equal, parity_only=True),
    binary("POW", POSITIVE, Y),
    binary("MUL_SILU", X, Y),
    binary("ADD", X, const(POSITIVE), "-learned", resized=[floats(3, 3, 6, 5)]),
    binary("MUL", const(0.5), X, "-scalar", layout="NHWC"),
    binary("SUB", X, const(POSITIVE), "-broadcast", layout="NC4HW4", parity_only=True),
    binary("ADD", X, given(Y, "NHWC"), "-mixed-tags", parity_only=True),
    binary("DIV", X, POSITIVE, reference=np.divide, parity_only=True),
    binary("MAX_TEMP", X, Y, reference=np.maximum, parity_only=True),
    binary("MIN_TEMP", X, Y, reference=np.minimum, parity_only=True),
    Case(
        OpType.BinaryOp,
        BinaryOp(op_type=Binary.ADD, activation_type=1),
        [X, Y],
        label="relu",
        parity_only=True,
    ),
    *(
        unary(
            op.name,
            DOMAINS.get(op.name, X),
            tolerance=APPROXIMATED.get(op.name, 1e-5),
            parity_only=op.name in STOCK,
        )
        for op in Unary
    ),
    *(unary(name, WHOLE, "-int", parity_only=True) for name in ("ABS", "NEG", "SQUARE", "SIGN")),
    unary("ROUND", HALVES, "-halves", tolerance=0, parity_only=True),
    unary("EXP", np.array([-200.0, 86.0, 100.0, 1000.0] * 4), "-clamped", parity_only=True),
    *(
        Case(
            OpType.Eltwise,
            Eltwise(type=kind),
            [X, Y, Y * X],
            "NC4HW4",
            label=kind.name,
            parity_only=kind.value > 0,
        )
        for kind in EltwiseType
    ),
    Case(
        OpType.Eltwise, Eltwise(type=EltwiseType.SUM, coeff=(1, 0)), [X, Y], label="first", parity_only=True
    ),
    Case(
        OpType.Eltwise,
        Eltwise(type=EltwiseType.SUM, coeff=(0.5, -2)),
        [X, Y],
        label="weighted",
        reference=lambda x, y: np.tensordot([0.5, -2], [x, y], 1),
        parity_only=True,
    ),
    Case(OpType.Sigmoid, None, [X]),
    Case(OpType.TanH, None, [X], "NC4HW4"),
    Case(OpType.ReLU, None, [X]),
    Case(OpType.ReLU, Relu(slope=0.1), [X], "NHWC", label="leaky"),
    Case(OpType.ReLU6, None, [X * 3]),
    Case(OpType.ReLU6, Relu6(min_value=-1.5, max_value=3.4028234e38), [X], label="open-ended"),
    Case(OpType.ELU, ELU(alpha=0.7), [X]),
    Case(OpType.Selu, Selu(scale=1.05, alpha=1.67), [X]),
    Case(OpType.Threshold, ELU(alpha=0.25), [X], no_gradient=True),
    Case(OpType.Select, None, [ints(2, 3, 4, 5, low=-1, high=2), X, Y]),
    Case(
        OpType.Select,
        None,
        [ints(3, 1, 5, low=0, high=2), const(2.0), Y],
        label="broadcast",
        parity_only=True,
    ),
    cast(X, "INT32", no_gradient=True),
    cast(X.round() + 0.0, "BOOL", no_gradient=True),
    cast(WHOLE, "FLOAT"),
    cast(WHOLE * 20, "UINT8"),
    cast(X * 20 + 100, "UINT8", parity_only=True),
    cast(X, "INT64", parity_only=True),
    cast(X, "HALF", parity_only=True),
    cast(WHOLE.astype(np.uint8), "FLOAT", parity_only=True),
    Case(OpType.CastLike, None, [WHOLE, const(Y)]),
    Case(OpType.ZerosLike, None, [X], no_gradient=True),
    Case(OpType.ZeroGrad, None, [X], parity_only=True),
]
