"""Complex numbers as pairs of real tensors, and Fourier transforms as matrix products."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ....support.internals import tree_map
from ..builder import Builder
from ..registry import EMITTERS, aten
from ..values import Unsupported, Value, constant, is_fixed
from .pooling import along

Parts = tuple[Value, Value]

_LINEAR = """
    view _unsafe_view unsqueeze squeeze alias clone detach permute expand repeat cat slice select flip
    index_select gather index sum mean neg constant_pad_nd slice_scatter select_scatter
""".split()  # noqa: SIM905
_LONGEST_TRANSFORM = 4096


def emit(g: Builder, op: Any, args: Sequence[Any]) -> Value:
    """An op that reads or gives complex numbers."""
    out, name = g.out, g.job.place.op
    if name in _LINEAR and op in EMITTERS and not (name == "constant_pad_nd" and args[2]):
        g.out = Value(out.shape, torch.float32)
        sides = [tree_map(lambda x, i=i: _parts(g, x)[i] if _is_number(x) else x, args) for i in (0, 1)]
        result: Any = tuple(g.reshape(EMITTERS[op](g, *side), out.shape) for side in sides)
    elif op.overloadpacket in ON_COMPLEX:
        result = ON_COMPLEX[op.overloadpacket](g, *args)
    else:
        raise Unsupported("on complex numbers")
    if isinstance(result, Value):
        return result
    if not out.dtype.is_complex:
        return result[0]
    return replace(out, parts=(g.expand(result[0], out.shape), g.expand(result[1], out.shape)))


def _is_number(x: Any) -> bool:
    """Whether an argument is data, as opposed to indices or a setting."""
    return isinstance(x, Value) and (x.is_float or x.dtype.is_complex)


def _parts(g: Builder, x: Any) -> Parts:
    if not isinstance(x, Value):
        return g.value(x.real, torch.float32), g.value(x.imag, torch.float32)
    if x.parts is not None:
        return x.parts
    if not x.dtype.is_complex:
        return g.cast(x, torch.float32), g.expand(g.value(0, torch.float32), x.shape)
    if x.const is None:  # The result of an op that cannot be written.
        return replace(x, dtype=torch.float32), replace(x, dtype=torch.float32)
    data = x.const.resolve_conj()
    return constant(data.real.float()), constant(data.imag.float())


def _product(g: Builder, x: Any, y: Any, times: Callable[[Value, Value], Value] | None = None) -> Parts:
    (a, b), (c, d) = _parts(g, x), _parts(g, y)
    times = times or (lambda p, q: g.binary("MUL", p, q))
    if isinstance(x, Value) and not x.dtype.is_complex:
        return times(a, c), times(a, d)
    if isinstance(y, Value) and not y.dtype.is_complex:
        return times(a, c), times(b, c)
    return g.binary("SUB", times(a, c), times(b, d)), g.binary("ADD", times(a, d), times(b, c))


def _sum(g: Builder, x: Any, y: Any, alpha: Any) -> tuple[Value, ...]:
    pairs = zip(_parts(g, x), _parts(g, y) if alpha == 1 else _product(g, y, alpha), strict=True)
    return tuple(g.binary(g.job.place.op.upper(), a, b) for a, b in pairs)


def _power(g: Builder, x: Value) -> Value:
    return g.binary("ADD", *(g.unary("SQUARE", part) for part in _parts(g, x)))


def _conjugate(g: Builder, x: Value) -> Parts:
    real, imaginary = _parts(g, x)
    return real, g.unary("NEG", imaginary)


def _quotient(g: Builder, x: Any, y: Any, *_: Any) -> tuple[Value, ...]:
    y = Value(getattr(y, "shape", ()), torch.complex64, parts=_parts(g, y))
    parts = _product(g, x, replace(y, parts=_conjugate(g, y)))
    return tuple(g.binary("REALDIV", part, _power(g, y)) for part in parts)


def _polar(g: Builder, length: Value, angle: Value) -> tuple[Value, ...]:
    return tuple(g.binary("MUL", length, g.unary(name, angle)) for name in ("COS", "SIN"))


def _as_real(g: Builder, x: Value) -> Value:
    return g.concat([g.reshape(part, (*x.shape, 1)) for part in _parts(g, x)], x.rank)


def _as_complex(g: Builder, x: Value) -> tuple[Value, ...]:
    return tuple(g.reshape(part, x.shape[:-1]) for part in g.chunks(x, x.rank - 1, 2))


def _transform(g: Builder, x: Value, dims: Sequence[int], normalization: int, setting: Any) -> Parts:
    """``setting`` is whether a real transform is one-sided, whether a complex one is forward, or a length."""
    kind, axes = g.job.place.op[-3:], [x.axis(dim) for dim in dims]
    for axis in axes if kind == "c2r" else axes[::-1]:
        given, wanted, ends_real = x.shape[axis], g.out.shape[axis], kind == "c2r" and axis == axes[-1]
        length = wanted if ends_real else given
        if is_fixed(length) and length > _LONGEST_TRANSFORM:
            raise Unsupported(f"over more than {_LONGEST_TRANSFORM:,} elements")
        sign = 1 if kind == "c2r" or (kind == "c2c" and not setting) else -1
        rows = g.reshape(g.arange(given), (given, 1))
        turns = g.cast(g.binary("MOD", g.binary("MUL", rows, g.arange(wanted)), length), torch.float32)
        angles = g.binary("MUL", g.binary("REALDIV", turns, length), sign * math.tau)
        weights = g.binary("POW", g.value(length, torch.float32), -normalization / 2)
        if ends_real:  # Each bin but the first and the middle one also stands for its mirror image.
            doubled = g.binary("MUL", rows, 2)
            tests = g.binary("GREATER_EQUAL", length, doubled), g.binary("GREATER", length, doubled)
            mirrored = g.binary("MINIMUM", tests[1], g.binary("GREATER", rows, 0))
            counts = g.binary("ADD", *(g.cast(test, torch.float32) for test in (tests[0], mirrored)))
            weights = g.binary("MUL", counts, weights)
        real, imaginary = _polar(g, weights, angles)
        matrix = Value(real.shape, torch.complex64, parts=(real, imaginary))
        parts = _product(g, x, matrix, lambda p, q, axis=axis: along(g, p, axis, q))  # type: ignore[misc]
        x = Value(parts[0].shape, torch.complex64, parts=parts)
    return _parts(g, x)


ON_COMPLEX: dict[Any, Callable[..., Any]] = {
    aten.view_as_real: _as_real,
    aten.view_as_complex: _as_complex,
    aten.complex: lambda g, real, imaginary: (real, imaginary),
    aten.polar: _polar,
    aten._to_copy: lambda g, x, *_: _parts(g, x),
    aten._conj: _conjugate,
    aten._conj_physical: _conjugate,
    aten.abs: lambda g, x: g.unary("SQRT", _power(g, x)),
    aten.angle: lambda g, x: g.binary("ATAN2", *_parts(g, x)[::-1]),
    aten.exp: lambda g, x: _polar(g, g.unary("EXP", _parts(g, x)[0]), _parts(g, x)[1]),
    aten.add: _sum,
    aten.sub: _sum,
    aten.mul: _product,
    aten.div: _quotient,
    aten._fft_r2c: _transform,
    aten._fft_c2c: _transform,
    aten._fft_c2r: _transform,
}
KEPT = (aten.complex.default, aten.polar.default, aten.angle.default)
"""Ops that torch would decompose into steps without an emitter."""
