"""Functions of vectors that no one instruction computes, to within a few units of float32's last place."""

import math
from collections.abc import Callable, Sequence

import torch

from .vectors import Vector

Combine = Callable[[Vector, Vector], Vector]

_LN2_HIGH = 0.693359375  # So few bits that its multiples are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in the low bits.
_ERF = (0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))
"""Formula 7.1.26 of Abramowitz and Stegun's Handbook of Mathematical Functions."""


def maximum(a: Vector, b: Vector) -> Vector:
    """The larger, or NaN if either is."""
    return b.compare("ne", b).select(b, a.at_least(b)) if a.dtype.is_floating_point else a.at_least(b)


def minimum(a: Vector, b: Vector) -> Vector:
    return b.compare("ne", b).select(b, a.at_most(b)) if a.dtype.is_floating_point else a.at_most(b)


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Its value, from coefficients that start with the constant one."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fma(x, coefficient)
    return total


def _split_exp(x: Vector, least: float) -> tuple[Vector, Vector]:
    """``half`` and ``r`` such that exp(x) is ``2 * half * exp(r)``, with r small. 2 * half may overflow."""
    x = x.at_least(least).at_most(89.0)
    shifted = x.fma(1 / math.log(2), _ROUNDER + 126)
    n = shifted - (_ROUNDER + 126)
    return (shifted.view(torch.int32) << 23).view(torch.float32), n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))


def exp(x: Vector) -> Vector:
    """Results below 2e-38 are 0."""
    half, r = _split_exp(x, -87.5)
    return polynomial(r, [2 / math.factorial(k) for k in range(7)]) * half


def expm1(x: Vector) -> Vector:
    half, r = _split_exp(x, -20.0)
    rest = polynomial(r, [1 / math.factorial(k) for k in range(1, 8)]) * r
    return rest.fma(half, half - 0.5) * 2.0


def tanh(x: Vector) -> Vector:
    grown = expm1(x.at_most(10.0) * 2.0)
    return grown / (grown + 2.0)


def erf(x: Vector) -> Vector:
    """Within 3e-7, like torch's own on the CPU."""
    slope, coefficients = _ERF
    t = 1.0 / x.intrinsic("fabs").fma(slope, 1.0)
    return (polynomial(t, coefficients) * t).fma(-exp(-(x * x)), 1.0).intrinsic("copysign", x)


def log(x: Vector) -> Vector:
    tiny = x.compare("lt", 2.0**-126)
    bits = tiny.select(x * 2.0**24, x).view(torch.int32)
    exponent = (bits - x.like(math.sqrt(0.5)).view(torch.int32)) >> 23
    fraction = (bits - (exponent << 23)).view(torch.float32)
    n = exponent.to(torch.float32) - tiny.select(x.like(24.0), 0.0)
    s = (fraction - 1.0) / (fraction + 1.0)
    y = n.fma(_LN2_HIGH, n.fma(_LN2_LOW, polynomial(s * s, [2 / k for k in range(1, 11, 2)]) * s))
    y = x.compare("lt", math.inf).select(y, x)
    return x.compare("gt", 0.0).select(y, x.compare("eq", 0.0).select(x.like(-math.inf), math.nan))


def add_byte_products(total: Vector, unsigned: Vector, signed: Vector) -> Vector:
    """Add to each int32 lane the products of the four bytes that the other two hold there. It needs VNNI."""
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
    result = total.code.call(total.kind, name, total.typed, unsigned.typed, signed.typed)
    return Vector(total.code, result, total.dtype, total.lanes)


def fold(vectors: Sequence[Vector], run: int, combine: Combine) -> list[Vector]:
    """Combine each ``run`` neighbouring lanes, a power of two, and pack the results into fewer vectors."""
    vectors, lanes = list(vectors), vectors[0].lanes
    while run > 1:
        pairs = [(vectors[i], vectors[min(i + 1, len(vectors) - 1)]) for i in range(0, len(vectors), 2)]
        vectors = [combine(*(a.shuffle(range(odd, 2 * lanes, 2), b) for odd in (0, 1))) for a, b in pairs]
        run //= 2
    return vectors


def transpose(rows: Sequence[Vector]) -> list[Vector]:
    """The columns of a square."""
    rows, half = list(rows), len(rows) // 2
    zips = [[start + i // 2 + i % 2 * len(rows) for i in range(len(rows))] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [rows[i].shuffle(picks, rows[i + half]) for i in range(half) for picks in zips]
    return rows
