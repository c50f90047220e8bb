"""What emitters work with: the module's tensors, and the file's tensors and ops that hold them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...format.schema import DataFormat, Op, TensorQuantInfo

Size = Any
"""An int, or a sympy expression of the free sizes. ``==`` asks whether two are always equal."""

Shape = tuple[Size, ...]

BYTES = (torch.uint8, torch.int8)


class Unsupported(Exception):
    """Raised by an emitter for a form of its op that MNN cannot compute. The message says which."""


class Place(NamedTuple):
    """Where in the user's module an op comes from."""

    layer: str = ""
    op: str = ""
    is_leaf: bool = False
    """Whether the layer has no children, so that its name can stand for the op."""
    source: str = ""


@dataclass(eq=False)
class Wire:
    """A tensor of the file."""

    shape: Shape
    dtype: torch.dtype
    layout: DataFormat
    step: "Step" = field(repr=False)
    shared: bool = False
    """Whether several ops read it, so that folding one of them into its producer would repeat that work."""
    grid: TensorQuantInfo | None = None
    name: str = ""

    @property
    def is_packed(self) -> bool:
        return self.layout == DataFormat.NC4HW4


@dataclass(eq=False)
class Step:
    """An op of the file. Its record gets tensor ids, and a name if it has none, once the graph is whole."""

    op: Op
    inputs: Sequence[Wire]
    outputs: list[Wire]
    place: Place
    graph: object
    note: Any = None
    """What a later emitter needs to fold this op into its own, or why the op cannot be written."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the module: a constant, or a wire that is reshaped and then has its axes put in ``order``.

    Those two, and unpacking NC4HW4, are only written when an op needs them, so most of them never are.
    """

    shape: Shape
    dtype: torch.dtype
    source: Wire | None = None
    const: Tensor | None = None
    order: tuple[int, ...] | None = None
    parts: tuple["Value", "Value"] | None = None
    """The real and imaginary parts of complex numbers, which MNN does not have."""

    @property
    def wire(self) -> Wire:
        assert self.source is not None
        return self.source

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_packed(self) -> bool:
        """Whether the wire is this very tensor in NC4HW4."""
        wire = self.source
        return wire is not None and wire.is_packed and self.order is None and wire.shape == self.shape

    @property
    def elements(self) -> Tensor | None:
        """The numbers that occur in it, if it is a constant or one that is repeated to free sizes."""
        note = self.source and self.source.step.note
        return note if isinstance(note, Tensor) else self.const

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def with_size(self, axis: int, size: Size) -> Shape:
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])


def constant(data: Tensor) -> Value:
    return Value(tuple(data.shape), data.dtype, const=data)


def stored_type(dtype: torch.dtype) -> torch.dtype:
    """The type that MNN computes in."""
    if dtype.is_complex:
        raise Unsupported("on complex numbers")
    return torch.float32 if dtype.is_floating_point else torch.int32


def is_fixed(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(max(sizes, key=lambda size: (size != 1, is_fixed(size))) for sizes in columns)


def without_repeats(data: Tensor) -> Tensor:
    """``data`` with length 1 on each axis along which it does not change."""
    for axis in range(data.ndim):
        if data.shape[axis] > 1:
            first = data.narrow(axis, 0, 1)
            if data.stride(axis) == 0 or torch.equal(data, first.expand_as(data)):
                data = first
    return data
