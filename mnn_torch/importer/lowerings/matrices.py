"""Bands, diagonals and factorisations."""

from ...format.schema import OpType
from ...ops import matrices as ops
from ..builder import Builder
from ..registry import lowers
from ..values import Value


@lowers(OpType.MatrixBandPart)
def band_part(b: Builder, p: object, x: Value, lower: Value, upper: Value) -> Value:
    return b.call(ops.band_part, x, lower, upper)


@lowers(OpType.EyeLike)
def eye_like(b: Builder, p: object, x: Value, offset: Value | None = None) -> Value:
    return b.call(ops.eye_like, x, offset or 0)


@lowers(OpType.Det)
def determinant(b: Builder, p: object, x: Value) -> Value:
    return b.call(ops.determinant, x)


@lowers(OpType.Svd)
def svd(b: Builder, p: object, x: Value) -> tuple[Value, ...]:
    return b.call_many(ops.svd, x)
