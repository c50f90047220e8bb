"""Typed vectors. Their arithmetic is IEEE's, one rounding an operation, so it equals torch's bit for bit."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .flow import Code

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "i1",
    torch.uint8: "i8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
_UNSIGNED = (torch.uint8, torch.bool)


def kind_of(dtype: torch.dtype, lanes: int) -> str:
    return f"<{lanes} x {TYPES[dtype]}>"


def suffix_of(dtype: torch.dtype, lanes: int) -> str:
    """How an intrinsic's name spells a vector type."""
    return f"v{lanes}" + (f"f{8 * dtype.itemsize}" if dtype.is_floating_point else TYPES[dtype])


def _literal(value: Any, dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        with np.errstate(over="ignore"):
            rounded = float(np.float32(value) if dtype == torch.float32 else value)
        return f"{TYPES[dtype]} 0x{struct.pack('>d', rounded).hex()}"
    return f"{TYPES[dtype]} {int(bool(value) if dtype == torch.bool else value)}"


def _arithmetic(floating: str, whole: str, swapped: bool = False) -> Any:
    def method(self: "Vector", other: Any) -> "Vector":
        a, b = (self.like(other), self) if swapped else (self, self.like(other))
        return a.operate(floating if self.dtype.is_floating_point else whole, b)

    return method


@dataclass(frozen=True, slots=True)
class Vector:
    """A value of the generated code. Python numbers beside it become constants of its type."""

    code: Code
    name: str
    dtype: torch.dtype
    lanes: int

    @staticmethod
    def full(code: Code, value: Any, dtype: torch.dtype = torch.float32, lanes: int = 0) -> "Vector":
        return Vector(code, f"splat ({_literal(value, dtype)})", dtype, lanes or code.target.lanes)

    @staticmethod
    def of(code: Code, values: Sequence[Any], dtype: torch.dtype) -> "Vector":
        return Vector(code, f"<{', '.join(_literal(x, dtype) for x in values)}>", dtype, len(values))

    @property
    def kind(self) -> str:
        return kind_of(self.dtype, self.lanes)

    @property
    def typed(self) -> tuple[str, str]:
        return self.kind, self.name

    def like(self, other: Any) -> "Vector":
        if not isinstance(other, Vector):
            return Vector.full(self.code, other, self.dtype, self.lanes)
        assert (other.dtype, other.lanes) == (self.dtype, self.lanes)
        return other

    def operate(self, instruction: str, other: Any, dtype: torch.dtype | None = None) -> "Vector":
        name = self.code.pure(f"{instruction} {self.kind} {self.name}, {self.like(other).name}")
        return Vector(self.code, name, dtype or self.dtype, self.lanes)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swapped=True)
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")

    def __rshift__(self, bits: Any) -> "Vector":
        return self.operate("lshr" if self.dtype in _UNSIGNED else "ashr", bits)

    def __neg__(self) -> "Vector":
        if not self.dtype.is_floating_point:
            return 0 - self
        return Vector(self.code, self.code.pure(f"fneg {self.kind} {self.name}"), self.dtype, self.lanes)

    def intrinsic(self, name: str, *others: Any) -> "Vector":
        """One of LLVM's functions of vectors of one type, such as "sqrt" or "floor"."""
        operands = [self.typed, *(self.like(x).typed for x in others)]
        result = self.code.call(self.kind, f"llvm.{name}.{suffix_of(self.dtype, self.lanes)}", *operands)
        return Vector(self.code, result, self.dtype, self.lanes)

    def fma(self, factor: Any, addend: Any) -> "Vector":
        """``self * factor + addend``, rounded once where the processor can."""
        return self.intrinsic("fmuladd", factor, addend)

    def compare(self, relation: str, other: Any) -> "Vector":
        """Whether "lt", "le", "gt", "ge", "eq" or "ne" holds. Only the last does for a NaN."""
        if self.dtype.is_floating_point:
            return self.operate(f"fcmp {'u' if relation == 'ne' else 'o'}{relation}", other, torch.bool)
        sign = "" if relation in ("eq", "ne") else "u" if self.dtype in _UNSIGNED else "s"
        return self.operate(f"icmp {sign}{relation}", other, torch.bool)

    def select(self, chosen: "Vector", other: Any) -> "Vector":
        text = (
            f"select {self.kind} {self.name}, {' '.join(chosen.typed)}, {' '.join(chosen.like(other).typed)}"
        )
        return Vector(self.code, self.code.pure(text), chosen.dtype, self.lanes)

    def at_least(self, bound: Any) -> "Vector":
        """The larger of the two. A NaN in ``self`` stays, and one in ``bound`` is passed over."""
        return self.compare("lt", bound).select(self.like(bound), self)

    def at_most(self, bound: Any) -> "Vector":
        return self.compare("gt", bound).select(self.like(bound), self)

    def to(self, dtype: torch.dtype) -> "Vector":
        """The same numbers in another type, as ``Tensor.to`` converts them."""
        if dtype == torch.bool and self.dtype != dtype:
            return self.compare("ne", 0)
        if TYPES[dtype] == TYPES[self.dtype]:
            return Vector(self.code, self.name, dtype, self.lanes)
        wider, unsigned = dtype.itemsize >= self.dtype.itemsize, self.dtype in _UNSIGNED
        if self.dtype.is_floating_point and dtype.is_floating_point:
            return self._cast("fpext" if wider else "fptrunc", dtype)
        if self.dtype.is_floating_point:
            whole = self._cast("fptosi", torch.int64 if dtype == torch.int64 else torch.int32)
            frozen = self.code.pure(f"freeze {whole.kind} {whole.name}")  # Out of range it has any one value.
            return Vector(self.code, frozen, whole.dtype, self.lanes).to(dtype)
        if dtype.is_floating_point:
            return (self if self.dtype.itemsize >= 4 else self.to(torch.int32))._cast("sitofp", dtype)
        return self._cast("trunc" if not wider else "zext" if unsigned else "sext", dtype)

    def view(self, dtype: torch.dtype) -> "Vector":
        """The same bits as another type, in as many lanes as they fill."""
        return self._cast("bitcast", dtype, self.lanes * self.dtype.itemsize // dtype.itemsize)

    def _cast(self, instruction: str, dtype: torch.dtype, lanes: int = 0) -> "Vector":
        lanes = lanes or self.lanes
        name = self.code.pure(f"{instruction} {self.kind} {self.name} to {kind_of(dtype, lanes)}")
        return Vector(self.code, name, dtype, lanes)

    def shuffle(self, picks: Iterable[int], other: "Vector | None" = None) -> "Vector":
        """The lanes at ``picks``, counting on into ``other``, which is zeros by default."""
        lanes = list(picks)
        if lanes == list(range(self.lanes)):
            return self
        second = "zeroinitializer" if other is None else self.like(other).name
        mask = f"<{len(lanes)} x i32> <{', '.join([f'i32 {lane}' for lane in lanes])}>"
        name = self.code.pure(f"shufflevector {self.kind} {self.name}, {self.kind} {second}, {mask}")
        return Vector(self.code, name, self.dtype, len(lanes))

    def resized(self, lanes: int) -> "Vector":
        """The first lanes, or all of them and then zeros."""
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)])

    def first(self) -> str:
        """The name of lane 0 as a scalar."""
        return self.code.pure(f"extractelement {self.kind} {self.name}, i32 0")


class Variable:
    """A vector that a loop carries."""

    def __init__(self, first: Vector) -> None:
        self._like, self._slot = first, first.code.slot(first.kind)
        self.set(first)

    def get(self) -> Vector:
        x = self._like
        return Vector(x.code, x.code.fresh(f"load {x.kind}, ptr {self._slot}"), x.dtype, x.lanes)

    def set(self, x: Vector) -> None:
        x.code.line(f"store {' '.join(self._like.like(x).typed)}, ptr {self._slot}")
