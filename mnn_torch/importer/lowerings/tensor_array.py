"""Tensor arrays. The ops take a handle and a flow, and only the flow holds the elements."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ...format.schema import OpType, TensorArray
from ...ops import movement
from ...ops import tensor_array as ops
from .. import limits, probe
from ..builder import Builder
from ..registry import lowers
from ..specs import dtype_of, layout_of
from ..values import Scalar, Sym, Value, substitute

_PASS_ARRAYS = OpType.Identity, OpType.ConvertTensor, OpType.If, OpType.While


@dataclass(frozen=True, eq=False)
class Array(Value):
    """A value whose node gives an :class:`ops.TensorArray`."""

    element: Tensor = field(default_factory=lambda: probe.meta(()))
    """A stand-in for its elements."""
    ranks: frozenset[int] = frozenset()
    """The ranks of everything that was put in."""


def as_tensor(b: Builder, x: Value) -> Value:
    """``x``, flattened as MNN holds it if it is an array."""
    return _tensor(b, x, probe.meta([1], x.dtype), ops.flatten, x) if isinstance(x, Array) else x


def operands_for(b: Builder, inputs: list[Value]) -> list[Value]:
    """The inputs of the current op, with no arrays among them unless it takes those."""
    if b.op.type in _PASS_ARRAYS or b.op.type.name.startswith("TensorArray"):
        return inputs
    return [as_tensor(b, x) for x in inputs]


@lowers(OpType.TensorArray)
def create(b: Builder, p: TensorArray, size: Value) -> tuple[Value, Value]:
    if len(p.element_shape) > limits.MAX_RANK:
        raise ValueError(f"elements of rank {len(p.element_shape)} are past the limit of {limits.MAX_RANK}")
    element = probe.meta([n if n > 0 else 1 for n in p.element_shape], dtype_of(p.t))
    ranks = frozenset([element.ndim] if element.ndim else [])
    empty = Array(probe.meta([1], element.dtype), layout_of(b.op.default_dimention_format), ranks=ranks)
    shape = [max(n, 0) for n in p.element_shape]
    args = b.anchor, _index(b, size), shape, element.dtype, p.dynamic_size
    array = replace(empty, element=element, node=_emit(b, empty.meta, ops.create, *args), exact=False)
    return array, array


@lowers(OpType.TensorArraySize)
def size(b: Builder, p: object, handle: Value, flow: Value) -> Value:
    count = Sym(_emit(b, 1, ops.length, _checked(flow)), 1, exact=False)
    # ONNX's SequenceLength is a scalar, but MNN gives a vector of one.
    return b.from_ints([count]).tagged(flow.layout)


@lowers(OpType.TensorArrayRead)
def read(b: Builder, p: object, handle: Value, index: Value, flow: Value) -> Value:
    return _elements(b, flow, _checked(flow).element, ops.read, flow, _index(b, index))


@lowers(OpType.TensorArrayWrite, OpType.TensorArrayInsert)
def write(b: Builder, p: object, handle: Value, index: Value, x: Value, flow: Value) -> Value:
    function = ops.write if b.op.type == OpType.TensorArrayWrite else ops.insert
    x = as_tensor(b, x)
    return _holding(b, _checked(flow), x, x.meta, function, flow, _index(b, index), x)


@lowers(OpType.TensorArrayErase)
def erase(b: Builder, p: object, handle: Value, index: Value, flow: Value) -> Value:
    return replace(flow, node=_emit(b, flow.meta, ops.erase, _checked(flow), _index(b, index)))


@lowers(OpType.TensorArrayGather)
def gather(b: Builder, p: object, handle: Value, indices: Value, flow: Value) -> Value:
    stacked = probe.meta((indices.meta.numel(), *_checked(flow).element.shape), flow.dtype)
    return _elements(b, flow, stacked, ops.gather, flow, _indices(b, indices))


@lowers(OpType.TensorArrayScatter)
def scatter(b: Builder, p: object, handle: Value, indices: Value, x: Value, flow: Value) -> Value:
    element = probe.meta(x.meta.shape[1:], x.dtype)
    return _holding(b, _checked(flow), x, element, ops.scatter, flow, _indices(b, indices), x)


@lowers(OpType.TensorArraySplit)
def split(b: Builder, p: TensorArray, handle: Value, x: Value, lengths: Value, flow: Value) -> Value:
    shape, given = list(x.meta.shape), _indices(b, lengths)
    first = given[0] if isinstance(given, list) and given and isinstance(given[0], int) else 1
    single = lengths.meta.numel() == 1
    if first < single:
        raise ValueError(f"it cannot split into pieces of length {first}")
    shape[p.axis] = min(first, shape[p.axis])
    if single and first == 1 and not p.keepdims:
        del shape[p.axis]
    empty = replace(_checked(flow), ranks=frozenset())
    return _holding(b, empty, x, probe.meta(shape, x.dtype), ops.split, x, given, p.axis, p.keepdims)


@lowers(OpType.TensorArrayConcat)
def concat(b: Builder, p: TensorArray, handle: Value, flow: Value) -> Value:
    element = _checked(flow).element
    joined = element.unsqueeze(p.axis) if p.new_axis and _checked(flow).ranks else element
    return _elements(b, flow, joined, ops.concat, flow, p.axis, p.new_axis)


def _checked(flow: Value) -> Array:
    if not isinstance(flow, Array):
        raise ValueError("its last input must come from a tensor array op")
    return flow


def _index(b: Builder, x: Value) -> Scalar:
    if x.meta.numel() != 1:
        x = b.move(operator.getitem, b.move(Tensor.flatten, x), 0)
    return b.ints(x)[0]


def _indices(b: Builder, x: Value) -> Any:
    """Python numbers where they are known without reading a tensor, which a Range's are."""
    if x.is_static:
        return b.ints(x)
    if x.node is not None and x.node.target is movement.arange:
        return _emit(b, [], ops.span, *x.node.args[1:4])
    return x


def _emit(b: Builder, example: Any, function: Callable[..., Any], *args: Any) -> Any:
    """A call that is never probed: how long an array is depends on the run."""
    return b.emit("call_function", function, substitute(args, b.node), {}, lambda *_: example, example)


def _tensor(b: Builder, flow: Value, like: Tensor, function: Callable[..., Any], *args: Any) -> Value:
    return Value(like, flow.layout, _emit(b, like, function, *args), exact=False)


def _elements(b: Builder, flow: Value, like: Tensor, function: Callable[..., Any], *args: Any) -> Value:
    x = _tensor(b, flow, like, function, *args)
    return x if len(_checked(flow).ranks) == 1 else b.with_guessed_rank(x)


def _holding(
    b: Builder, flow: Array, x: Value, element: Tensor, function: Callable[..., Any], *args: Any
) -> Array:
    """``flow`` after a call that puts in elements like ``element``, which come from ``x``."""
    flat, ranks = probe.meta([1], x.dtype), flow.ranks | {element.ndim} | ({-1} if x.guard else set())
    return Array(flat, x.layout, _emit(b, flat, function, *args), exact=False, element=element, ranks=ranks)
