"""Elementwise ops, activations, reductions and matrix products."""

from .record import EMPTY, ByteEnum, FloatArray, Floats, Int8Array, Ints, OpenEnum, Table
from .tensors import DataType


class BinaryOpOperation(OpenEnum):
    ADD, SUB, MUL, DIV, MAX_TEMP, MIN_TEMP, POW, REALDIV, MINIMUM, MAXIMUM = range(10)
    GREATER, GREATER_EQUAL, LESS, FLOORDIV, SquaredDifference, EQUAL, LESS_EQUAL, FLOORMOD = range(10, 18)
    MOD, ATAN2, LOGICALOR, NOTEQUAL, BITWISE_AND, BITWISE_OR, BITWISE_XOR = range(19, 26)
    LOGICALXOR, LEFTSHIFT, RIGHTSHIFT, MUL_SILU = range(26, 30)


class UnaryOpOperation(OpenEnum):
    ABS, NEG, FLOOR, CEIL, SQUARE, SQRT, RSQRT, EXP, LOG, SIN, COS, TAN, ASIN, ACOS, ATAN = range(15)
    RECIPROCAL, LOG1P, BNLL, ACOSH, SINH, ASINH, ATANH, SIGN, ROUND, COSH = range(15, 25)
    ERF, ERFC, ERFINV, EXPM1, SIGMOID, TANH, HARDSWISH, GELU, GELU_STANDARD, SILU = range(25, 35)


class EltwiseType(ByteEnum):
    PROD, SUM, MAXIMUM, SUB = range(4)


class ReductionType(ByteEnum):
    SUM, ASUM, SUMSQ, MEAN, MAXIMUM, MINIMUM, PROD, ANY, ALL = range(9)


class BinaryOp(Table):
    op_type: BinaryOpOperation = BinaryOpOperation.ADD
    t: DataType = DataType.DT_FLOAT
    activation_type: int = 0


class UnaryOp(Table):
    op_type: UnaryOpOperation = UnaryOpOperation.ABS
    t: DataType = DataType.DT_INVALID
    table_int8: Int8Array = EMPTY


class Eltwise(Table):
    type: EltwiseType = EltwiseType.PROD
    coeff: Floats = ()


class CastParam(Table):
    src_t: DataType = DataType.DT_INVALID
    dst_t: DataType = DataType.DT_INVALID


class Relu(Table):
    slope: float = 0.0


class Relu6(Table):
    min_value: float = 0.0
    max_value: float = 6.0


class PRelu(Table):
    slope_count: int = 0
    slope: FloatArray = EMPTY


class ELU(Table):
    alpha: float = 0.0


class Selu(Table):
    scale: float = 0.0
    alpha: float = 0.0


class ReductionParam(Table):
    operation: ReductionType = ReductionType.SUM
    dim: Ints = ()
    coeff: float = 0.0
    keep_dims: bool = False
    d_type: DataType = DataType.DT_FLOAT


class MomentsParam(Table):
    dim: Ints = ()
    keep_dims: bool = True
    d_type: DataType = DataType.DT_FLOAT


class ArgMax(Table):
    out_max_val: int = 0
    top_k: int = 0
    axis: int = 0
    softmax_threshold: int = 0


class TopKV2(Table):
    t: DataType = DataType.DT_FLOAT
    sorted: bool = False
    largest: bool = True


class CumSum(Table):
    exclusive: bool = False
    reverse: bool = False


class MatMul(Table):
    t: DataType = DataType.DT_INVALID
    transpose_a: bool = False
    transpose_b: bool = False
    weight: FloatArray = EMPTY
    bias: FloatArray = EMPTY


class BatchMatMulParam(Table):
    adj_x: bool = False
    adj_y: bool = False


class RandomUniform(Table):
    seed: int = 0
    seed2: int = 0
    type: DataType = DataType.DT_FLOAT
    low: float = 0.0
    high: float = 1.0


class StftParam(Table):
    n_fft: int = 0
    hop_length: int = 0
    abs: bool = True
