"""The interface that emitters build on: ops on values, with torch's broadcasting."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from ...format.schema import (
    Axis,
    BinaryOp,
    BinaryOpOperation,
    Op,
    OpType,
    Range,
    ReductionParam,
    ReductionType,
    StridedSliceParam,
    UnaryOp,
    UnaryOpOperation,
)
from .graph import NC4HW4, NCHW, Graph, to_array
from .sizes import as_size, floor_divide
from .values import (
    BYTES,
    Shape,
    Size,
    Value,
    Wire,
    broadcast_shape,
    constant,
    inverse,
    is_fixed,
    stored_type,
    without_repeats,
)

_COMPARISONS = ("GREATER", "GREATER_EQUAL", "EQUAL", "NOTEQUAL")
_FOLDED: dict[str, Any] = {
    "ADD": torch.add, "SUB": torch.sub, "MUL": torch.mul, "GREATER": torch.gt, "GREATER_EQUAL": torch.ge,
    "MAXIMUM": torch.maximum, "MINIMUM": torch.minimum, "SQRT": torch.sqrt, "POW": torch.pow,
    "COS": torch.cos, "SIN": torch.sin, "MOD": lambda a, b: a.fmod(b) if a.is_floating_point() else a % b,
    "REALDIV": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
}  # fmt: skip
"""What emitters do with weights and index tables. On constants it is done at once."""
_FROM_ONNX = 1
LARGEST_FOLDED = 2**18
"""Elements of a constant that is stored, although the file could compute it from much smaller ones."""


class Builder(Graph):
    """While an emitter runs, ``out`` has the shape and dtype of the result that torch expects, or a list."""

    out: Any
    node: torch.fx.Node

    def op(self, kind: OpType, table: Any, *operands: Value | Wire, like: Value | None = None) -> Value:
        """An op on NCHW operands whose result is shaped ``like`` a value, by default ``out``."""
        like = like or self.out
        wires = [self.plain(x) if isinstance(x, Value) else x for x in operands]
        return Value(
            like.shape, like.dtype, self.add(kind, table, wires, like.shape, stored_type(like.dtype))
        )

    def ops(self, kind: OpType, table: Any, *operands: Value | Wire, like: Sequence[Value]) -> list[Value]:
        """The same for an op with several results."""
        wires = [self.plain(x) if isinstance(x, Value) else x for x in operands]
        results = [(x.shape, stored_type(x.dtype), wires[0].layout) for x in like]
        step = self.step(Op(type=kind, main=table, default_dimention_format=NCHW), wires, results)
        return [Value(x.shape, x.dtype, wire) for x, wire in zip(like, step.outputs, strict=True)]

    def image_op(self, kind: OpType, table: Any, x: Value, shape: Shape, *more: Wire) -> Value:
        """An op from floats in NC4HW4 to the same."""
        wire = self.add(kind, table, [self.packed(x), *more], shape, torch.float32, NC4HW4)
        return Value(wire.shape, x.dtype, wire)

    def in_place(self, kind: OpType, table: Any, x: Value) -> Value:
        """An elementwise op on the wire of ``x``, whatever its shape and layout."""
        wire = x.wire if x.source and x.wire.dtype not in BYTES else None
        if wire is None:
            return self.op(kind, table, x, like=x)
        return replace(x, source=self.add(kind, table, [wire], wire.shape, wire.dtype, wire.layout))

    def value(self, x: Any, dtype: torch.dtype) -> Value:
        """A value, a number or an expression of sizes as a value of this type."""
        if isinstance(x, Value):
            return self.cast(x, dtype)
        if isinstance(x := as_size(x), sympy.Basic):
            wire = self.sizes.wire(x)
            return self.cast(Value((), wire.dtype, wire), dtype)
        return constant(torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None).to(dtype))

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        """``x.to(dtype)``. Every float is a float32, and every integer an int32 within its type's range."""
        if x.dtype == dtype:
            return x
        if x.const is not None:
            return constant(x.const.to(dtype))
        if dtype == torch.bool:
            return self.negate(self.equal(x, self.value(0, x.dtype)))
        wire = x.wire
        if wire.dtype in BYTES or wire.dtype != stored_type(dtype):
            wire = self.converted(wire, stored_type(dtype))
        y = replace(x, dtype=dtype, source=wire)
        return y if x.dtype == torch.bool else self.wrapped(y)

    def wrapped(self, x: Value) -> Value:
        """``x`` after the overflow that its type has in torch, if that is narrower than int32."""
        if x.is_float or x.dtype == torch.bool or x.dtype.itemsize > 2 or x.const is not None:
            return x
        low, wide = torch.iinfo(x.dtype).min, replace(x, dtype=torch.int32)
        wide = self.binary("MOD", self.binary("SUB", wide, low), 256**x.dtype.itemsize)
        return replace(self.binary("ADD", wide, low), dtype=x.dtype)

    def unary(self, name: str, x: Value) -> Value:
        if x.const is not None and name in _FOLDED:
            return constant(_FOLDED[name](x.const))
        return self.in_place(OpType.UnaryOp, UnaryOp(op_type=UnaryOpOperation[name]), x)

    def binary(self, name: str, a: Any, b: Any) -> Value:
        """A BinaryOp on two values of one type, of which one may be a number."""
        dtype = (a if isinstance(a, Value) else b).dtype
        a, b = (x if isinstance(x, Value) else self.value(x, dtype) for x in (a, b))
        shape, dtype = broadcast_shape(a.shape, b.shape), torch.bool if name in _COMPARISONS else dtype
        is_known = a.const is not None and b.const is not None and name in _FOLDED
        if is_known and math.prod(shape) <= max(LARGEST_FOLDED, a.numel, b.numel):
            return constant(_FOLDED[name](a.const, b.const))
        neutral = {"ADD": 0, "SUB": 0, "MUL": 1, "REALDIV": 1}.get(name)
        if (
            neutral is not None
            and b.elements is not None
            and a.shape == shape
            and (b.elements == neutral).all()
        ):
            return a
        order = a.order or b.order
        if order and len(order) == len(shape) and all(_turns_freely(x, order) for x in (a, b)):
            a, b = (self._turned(self.with_rank(x, len(shape)), inverse(order)) for x in (a, b))
            return self.permute(self.binary(name, a, b), order)
        if name in _COMPARISONS and a.is_float:
            # Where it broadcasts anything but one number, MNN compares the bits of floats.
            wires, like = [self.plain(x if x.numel == 1 else self.expand(x, shape)) for x in (a, b)], None
        else:
            wires, like = self._operands(a, b, shape, packs=dtype.is_floating_point)
        table = BinaryOp(op_type=BinaryOpOperation[name])
        layout = (like.shape, stored_type(dtype), like.layout) if like else (shape, stored_type(dtype))
        return Value(shape, dtype, self.add(OpType.BinaryOp, table, wires, *layout))

    def equal(self, a: Value, b: Value) -> Value:
        if not a.is_float:
            return self.binary("EQUAL", a, b)
        # MNN's EQUAL compares the bits of floats.
        return self.binary("MINIMUM", self.binary("GREATER_EQUAL", a, b), self.binary("GREATER_EQUAL", b, a))

    def negate(self, x: Value) -> Value:
        """Logical not, of booleans."""
        return constant(~x.const) if x.const is not None else self.binary("BITWISE_XOR", x, True)

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        dtype = (a if isinstance(a, Value) else b).dtype
        operands = [condition, self.value(a, dtype), self.value(b, dtype)]
        shape = broadcast_shape(*(x.shape for x in operands))
        if (known := condition.elements) is not None and (known.all() or not known.any()):
            return self.expand(operands[1 if known.all() else 2], shape)
        test, first, second = (x.const for x in operands)
        if test is not None and first is not None and second is not None:
            return constant(torch.where(test, first, second))
        operands = [x if i and x.numel == 1 else self.expand(x, shape) for i, x in enumerate(operands)]
        return self.op(OpType.Select, None, *operands, like=Value(shape, dtype))

    def as_image(self, x: Value) -> Value:
        """(N, C, ...) with four axes."""
        return self.reshape(x, (*x.shape, 1, 1)[:4]) if x.rank <= 4 else self.merge_axes(x, 3, x.rank)

    def channels_first(self, x: Value, layout: str) -> Value:
        return self.permute(x, [0, x.rank - 1, *range(1, x.rank - 1)]) if layout == "NHWC" else x

    def in_layout(self, x: Value, layout: str) -> Value:
        """The inverse of :meth:`channels_first`."""
        return self.permute(x, [0, *range(2, x.rank), 1]) if layout == "NHWC" else x

    def with_rank(self, x: Value, rank: int) -> Value:
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def expand(self, x: Value, shape: Shape) -> Value:
        if (x := self.with_rank(x, len(shape))).shape == tuple(shape):
            return x
        if x.const is not None and is_fixed(*shape):
            return constant(x.const.expand(shape))
        # The op broadcasts both ways, so a size that stays needs no arithmetic.
        wanted = [1 if size == own else size for size, own in zip(shape, x.shape, strict=True)]
        y = self.op(OpType.BroadcastTo, None, x, self.sizes.vector(wanted), like=Value(shape, x.dtype))
        # A cast among floats or among integers keeps the wire, so the note holds what the file does.
        if x.elements is not None:
            y.wire.step.note = torch.from_numpy(to_array(without_repeats(x.elements)))
        return y

    def arange(self, stop: Size) -> Value:
        if is_fixed(stop):
            return constant(torch.arange(stop))
        bounds = [self.value(x, torch.int64) for x in (0, stop, 1)]
        return self.op(OpType.Range, Range(), *bounds, like=Value((stop,), torch.int64))

    def moved(self, kind: OpType, table: Any, xs: Sequence[Value], shape: Shape, *more: Wire) -> Value:
        """An op that only copies elements, which stay in NC4HW4 if they are there."""
        packs = any(x.is_packed for x in xs) and all(x.const is None for x in xs)
        wires = [self.packed(x) if packs else self.plain(x, narrow=len(xs) == 1) for x in xs]
        wire = self.add(kind, table, [*wires, *more], shape, wires[0].dtype, wires[0].layout)
        return Value(tuple(map(as_size, shape)), xs[0].dtype, wire)

    def slice(self, x: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
        """``length`` elements of an axis, ``step`` apart."""
        if start == 0 and step == 1 and length == x.shape[axis]:
            return x
        if x.const is not None and is_fixed(start, length, step):
            return constant(x.const.movedim(axis, 0)[start::step][:length].movedim(0, axis))
        if x.order:
            return self.permute(self.slice(self.unpermuted(x), x.order[axis], start, length, step), x.order)
        stop = as_size(start + (length - 1) * step + 1)
        stop = 2**30 if stop == x.shape[axis] else stop
        bounds = [self.sizes.vector([item]) for item in (start, stop, axis, step)]
        table = StridedSliceParam(from_type=_FROM_ONNX)
        return self.moved(OpType.StridedSlice, table, [x], x.with_size(axis, length), *bounds)

    def chunks(self, x: Value, axis: int, count: int) -> list[Value]:
        length = floor_divide(x.shape[axis], count)
        return [self.slice(x, axis, i * length, length) for i in range(count)]

    def concat(self, xs: Sequence[Value], axis: int) -> Value:
        xs = [x for x in xs if x.numel != 0] or xs[:1]
        if len(xs) == 1:
            return xs[0]
        if all(x.const is not None for x in xs):
            return constant(torch.cat([x.const for x in xs], axis))  # type: ignore[misc]
        if (order := xs[0].order) and all(x.order == order for x in xs):
            return self.permute(self.concat([self.unpermuted(x) for x in xs], order[axis]), order)
        shape = xs[0].with_size(axis, sum(x.shape[axis] for x in xs))
        return self.moved(OpType.Concat, Axis(axis=axis), xs, shape)

    def gather(self, x: Value, axis: int, indices: Value) -> Value:
        """Replace an axis by the slices at indices that are not negative."""
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        if x.const is not None and indices.const is not None:
            return constant(x.const.index_select(axis, indices.const.flatten()).view(shape))
        indices = indices if indices.rank else self.reshape(indices, (1,))
        inputs = [self.plain(x, narrow=True), self.plain(indices), self.sizes.vector([axis])]
        actual = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return Value(shape, x.dtype, self.add(OpType.GatherV2, None, inputs, actual, inputs[0].dtype))

    def reduce(self, name: str, x: Value, axes: Sequence[int]) -> Value:
        """A Reduction that keeps its axes."""
        if not (axes := sorted(axis for axis in axes if x.shape[axis] != 1)):
            return x
        if x.const is not None and name in ("SUM", "MAXIMUM"):
            return constant((torch.sum if name == "SUM" else torch.amax)(x.const, axes, keepdim=True))
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        table = ReductionParam(operation=ReductionType[name], dim=tuple(axes), keep_dims=True)
        return self.op(OpType.Reduction, table, x, like=Value(shape, x.dtype))

    def merge_axes(self, x: Value, start: int, stop: int) -> Value:
        return self.reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))

    def _turned(self, x: Value, dims: Sequence[int]) -> Value:
        is_plain = x.const is None and x.order is None
        return self.reshape(x, [x.shape[dim] for dim in dims]) if is_plain else self.permute(x, dims)

    def _operands(self, a: Value, b: Value, shape: Shape, packs: bool) -> tuple[list[Wire], Wire | None]:
        """The wires for a BinaryOp, and one with the shape and layout of its result unless that is plain."""
        pair = [a, b]
        for i, (x, other) in enumerate(((a, b), (b, a))):
            if other.const is not None and other.numel != 0 and x.const is None:
                core = without_repeats(other.const)
                if broadcast_shape(x.shape, tuple(core.shape)) == shape:
                    pair[1 - i] = constant(
                        core.reshape(()) if core.numel() == 1 and x.shape == shape else core
                    )
        usable = [x.source is not None and x.order is None and x.wire.is_packed and packs for x in pair]
        for i, (x, other) in enumerate((pair, pair[::-1])):
            if not usable[i] or x.shape != shape:
                continue
            if other.const is not None and other.rank == 0:
                wire = self.plain(other)
            elif usable[1 - i] and other.shape == shape and other.wire.shape == x.wire.shape:
                wire = other.wire
            elif x.is_packed and (other.is_packed or (other.const is None and other.shape == shape)):
                wire = self.packed(self.with_rank(other, x.rank))
            else:
                continue
            return [wire, x.wire] if i else [x.wire, wire], x.wire
        return [self.plain(x) for x in pair], None


def _turns_freely(x: Value, order: Sequence[int]) -> bool:
    """Whether ``x`` takes the axes of another operand's wire without moving an element."""
    places = [place for place, size in zip(order[::-1], x.shape[::-1], strict=False) if size != 1]
    return x.const is not None or x.order == order or (x.order is None and places == sorted(places)[::-1])
