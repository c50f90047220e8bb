"""The graph being written. It puts off reshapes, transposes and packing until an op needs them."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...format.blobs import make_blob
from ...format.schema import (
    CastParam,
    DataFormat,
    DataType,
    Input,
    Op,
    OpType,
    Permute,
    Reshape,
    SqueezeParam,
    SubGraphProto,
    TensorConvertInfo,
)
from ...graph.traits import Trait, has
from ..report import SavedWeight
from ..storage import Storages
from .encodings import Encodings
from .sizes import Sizes, as_size
from .values import (
    BYTES,
    Place,
    Shape,
    Size,
    Step,
    Value,
    Wire,
    constant,
    inverse,
    is_fixed,
    stored_type,
    without_repeats,
)

NCHW, NHWC, NC4HW4 = DataFormat.NCHW, DataFormat.NHWC, DataFormat.NC4HW4
_SMALL = 2**14  # Elements of a constant that are stored even if they repeat.


@dataclass
class Job:
    """What a graph shares with its subgraphs."""

    encodings: Encodings
    storage: Storages = None
    place: Place = field(default_factory=Place)
    subgraphs: list[SubGraphProto] = field(default_factory=list)
    reused: set[int] = field(default_factory=set)
    """The addresses of weights that many ops read."""
    tagged_results: set[Wire] = field(default_factory=set)
    """The outputs of imported models, which keep their tags as outputs of the file."""
    rounded: list[SavedWeight] = field(default_factory=list)
    gaps: dict[tuple[str, str], list[Place]] = field(default_factory=dict)
    """The ops that are needed but cannot be written, by what they are and their source line."""


class Graph:
    """Ops in the order they were added. One that is added twice is kept once."""

    def __init__(self, job: Job, outer: "Graph | None" = None) -> None:
        self.job, self.is_main = job, outer is None
        self.steps: list[Step] = []
        self.sizes: Sizes = Sizes(self, outer.sizes if outer else None)
        self.captured: dict[Wire, Wire] = {}
        """For each wire of an outer graph that is read here, the input that stands for it."""
        self._seen: dict[Any, Step] = {}

    def step(
        self, op: Op, inputs: Sequence[Wire], results: Sequence[tuple[Shape, torch.dtype, DataFormat]]
    ) -> Step:
        """Add an op, with the shape, type and layout of each result."""
        step = Step(op, [self.local(wire) for wire in inputs], [], self.job.place, self)
        step.outputs = [Wire(tuple(map(as_size, shape)), *rest, step) for shape, *rest in results]  # type: ignore[arg-type,call-arg]
        self.steps.append(step)
        return step

    def add(
        self,
        kind: OpType,
        table: Any,
        inputs: Sequence[Wire],
        shape: Shape,
        dtype: torch.dtype,
        layout: DataFormat = NCHW,
    ) -> Wire:
        """Add an op with one result."""
        settings = tuple(vars(table).values()) if table is not None else ()
        repeatable = all(isinstance(x, int | float | tuple) for x in settings) and not has(kind, Trait.RANDOM)
        key = (kind, settings, *inputs) if repeatable and inputs else object()
        if key not in self._seen:
            op = Op(type=kind, main=table, default_dimention_format=NCHW)
            self._seen[key] = self.step(op, inputs, [(shape, dtype, layout)])
        return self._seen[key].outputs[0]

    def input(self, shape: Shape, dtype: torch.dtype, layout: DataFormat = NCHW) -> Wire:
        dtype = dtype if dtype in BYTES else stored_type(dtype)
        dims = tuple(size if is_fixed(size) else -1 for size in shape)
        table = Input(dims=dims, dtype=data_type(dtype), dformat=layout)
        return self.add(OpType.Input, table, [], shape, dtype, layout)

    def local(self, wire: Wire) -> Wire:
        """``wire``, or the input that stands for it if it belongs to an outer graph."""
        if wire.step.graph is self:
            return wire
        if wire not in self.captured:
            self.captured[wire] = self.input(wire.shape, wire.dtype, wire.layout)
        return self.captured[wire]

    def stored(self, data: Tensor) -> Wire:
        """A Const op."""
        array = to_array(data)
        key = array.shape, array.dtype, hashlib.sha1(array.tobytes(), usedforsecurity=False).digest()
        if key not in self._seen:
            wire = self.add(OpType.Const, make_blob(array), [], array.shape, stored_type(data.dtype))
            self._seen[key] = wire.step
        return self._seen[key].outputs[0]

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        if (shape := tuple(map(as_size, shape))) == x.shape:
            return x
        if x.const is not None and is_fixed(*shape):
            return constant(x.const.reshape(shape))
        if x.order is not None and (regrouped := _regrouped(x, shape)):
            return regrouped
        if x.order is not None or x.const is not None:
            return Value(shape, x.dtype, self.plain(x, narrow=True))
        return replace(x, shape=shape)

    def permute(self, x: Value, dims: Sequence[int]) -> Value:
        dims = [x.axis(dim) for dim in dims]
        if x.const is not None:
            return constant(x.const.permute(dims))
        shape, order = tuple(x.shape[dim] for dim in dims), tuple(x.order[d] if x.order else d for d in dims)
        return replace(x, shape=shape, order=None if order == tuple(range(x.rank)) else order)

    def unpermuted(self, x: Value) -> Value:
        return self.permute(x, inverse(x.order)) if x.order else x

    def plain(self, x: Value, narrow: bool = False) -> Wire:
        """A wire that is ``x`` in NCHW. Bytes become int32 unless its reader takes them ``narrow``."""
        if x.const is not None:
            return self._plain_constant(x.const)
        wire = x.wire
        if wire.dtype in BYTES and not narrow:
            wire = self.converted(wire, torch.int32)
        moved = [axis for axis, size in zip(x.order or (), x.shape, strict=False) if size != 1]
        if x.order is None or moved == sorted(moved):
            return self._reshaped(self.tagged(wire, NCHW), x.shape)
        wire = self._reshaped(self.tagged(wire, NCHW), self.unpermuted(x).shape)
        return self.add(OpType.Permute, Permute(dims=x.order), [wire], x.shape, wire.dtype)

    def exposed(self, x: Value) -> Wire:
        """A wire with the shape and the elements of ``x``, in any layout but NC4HW4."""
        as_it_is = (
            x.source is not None and x.order is None and x.wire.shape == x.shape and not x.wire.is_packed
        )
        return x.wire if as_it_is else self.plain(x, narrow=True)

    def declare(self, x: Value, layout: DataFormat) -> None:
        """If ``x`` is an input of the file that nothing has read yet, give that this tag."""
        if x.source is None or x.order or x.shape != x.wire.shape or x.wire.step.op.type != OpType.Input:
            return
        if self.is_main and not any(x.wire in step.inputs for step in self.steps):
            x.wire.layout = x.wire.step.op.main.dformat = layout

    def packed(self, x: Value) -> Wire:
        """A wire that is ``x`` in NC4HW4."""
        return x.wire if x.is_packed else self.tagged(self.plain(x), NC4HW4)

    def tagged(self, wire: Wire, layout: DataFormat) -> Wire:
        """The same shape and elements under another tag."""
        if wire.layout == layout:
            return wire
        if NHWC in (layout, wire.layout) and len(wire.shape) != 2:
            # A conversion moves the channels of anything but a matrix.
            matrix = self._reshaped(wire, (math.prod(wire.shape[:1]), math.prod(wire.shape[1:])))
            return self._reshaped(self.tagged(matrix, layout), wire.shape)
        table = TensorConvertInfo(source=wire.layout, dest=layout)
        return self.add(OpType.ConvertTensor, table, [wire], wire.shape, wire.dtype, layout)

    def converted(self, wire: Wire, dtype: torch.dtype) -> Wire:
        """A Cast op, unless the wire has that type."""
        if wire.dtype == dtype:
            return wire
        wire = self.tagged(wire, NCHW)
        table = CastParam(src_t=data_type(wire.dtype), dst_t=data_type(dtype))
        return self.add(OpType.Cast, table, [wire], wire.shape, dtype)

    def copied(self, wire: Wire) -> Wire:
        """A new tensor with the same elements, which no other op reads."""
        table = TensorConvertInfo(source=wire.layout, dest=wire.layout)
        op = Op(type=OpType.ConvertTensor, main=table, default_dimention_format=NCHW)
        return self.step(op, [wire], [(wire.shape, wire.dtype, wire.layout)]).outputs[0]

    def _plain_constant(self, data: Tensor) -> Wire:
        if data.numel() <= _SMALL or (core := without_repeats(data)).numel() == data.numel():
            return self.stored(data)
        operands = [self.stored(core), self.sizes.vector(data.shape)]
        return self.add(OpType.BroadcastTo, None, operands, tuple(data.shape), operands[0].dtype)

    def _reshaped(self, wire: Wire, shape: Shape) -> Wire:
        while wire.shape != shape and wire.step.note == "reshaped" and wire.grid is None:
            wire = wire.step.inputs[0]
        if wire.shape == shape:
            return wire
        # In a stored shape, 0 copies the input's size and one -1 is inferred.
        kept = [axis < len(wire.shape) and size == wire.shape[axis] for axis, size in enumerate(shape)]
        dims = [size if is_fixed(size) else 0 if same else -1 for size, same in zip(shape, kept, strict=True)]
        if not shape:
            result = self.add(OpType.Squeeze, SqueezeParam(), [wire], shape, wire.dtype, wire.layout)
        else:
            computed = [self.sizes.vector(shape)] if dims.count(-1) > 1 else []
            table = Reshape(dims=() if computed else tuple(dims))
            result = self.add(OpType.Reshape, table, [wire, *computed], shape, wire.dtype, wire.layout)
        result.step.note = "reshaped"
        return result


def _regrouped(x: Value, shape: Shape) -> Value | None:
    """A reshape that puts off the transpose further, if the axes that change are neighbours in the wire."""
    assert x.order is not None
    shortest = min(x.rank, len(shape))
    head = next((i for i in range(shortest) if x.shape[i] != shape[i]), shortest)
    tail = next((i for i in range(shortest - head) if x.shape[-1 - i] != shape[-1 - i]), shortest - head)
    old, count = x.order[head : x.rank - tail], len(shape) - head - tail
    if not old or not count or old != tuple(range(old[0], old[0] + len(old))):
        return None
    kept = [place + (count - len(old)) * (place > old[0]) for place in x.order]
    order = (*kept[:head], *range(old[0], old[0] + count), *kept[x.rank - tail :])
    return replace(x, shape=shape, order=None if order == tuple(range(len(shape))) else order)


def data_type(dtype: torch.dtype) -> DataType:
    return (
        DataType.DT_FLOAT
        if dtype.is_floating_point
        else DataType[f"DT_{str(dtype).removeprefix('torch.').upper()}"]
    )


def to_array(data: Tensor) -> np.ndarray:
    """The numbers as MNN holds them: float32, or int32 that saturates."""
    dtype = stored_type(data.dtype)
    if data.dtype == torch.int64:
        data = data.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    elif data.dtype == torch.float64:
        data = torch.where(data.isinf(), data, data.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))
    return data.detach().to(dtype).contiguous().numpy()
