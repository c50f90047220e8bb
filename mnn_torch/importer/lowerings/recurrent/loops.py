"""Recognising the loops that the converter makes of LSTMs and GRUs, so that they run on fused kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....format.schema import (
    Axis,
    BinaryOp,
    Blob,
    Convolution2D,
    Op,
    OpType,
    Reshape,
    Slice,
    SubGraphProto,
    TensorConvertInfo,
    UnaryOp,
)
from ....format.schema import DataFormat as Format
from ....format.weights import blob_array, conv_weight
from ....ops.recurrent import Cell, Recurrence
from ... import probe, windows
from ...builder import Builder
from ...values import Stored, Value

_MAX_OPS = 100


@dataclass(frozen=True)
class _Term:
    """An expression over the body's inputs. Two compare equal if they are built alike."""

    head: Any
    operands: tuple[Any, ...] = ()

    def __add__(self, other: Any) -> "_Term":
        return _Term("ADD", (self, other))

    def __sub__(self, other: Any) -> "_Term":
        return _Term("SUB", (self, other))

    def __mul__(self, other: Any) -> "_Term":
        return _Term("MUL", (self, other))

    def then(self, head: Any, *others: Any) -> "_Term":
        return _Term(head, (self, *others))


def fuse_recurrent(b: Builder, body: SubGraphProto, inputs: Sequence[Value]) -> list[Value] | None:
    """The loop's outputs if it is exactly the converter's LSTM or GRU, else None."""
    convolutions = [(i, op.main) for i, op in enumerate(body.nodes) if op.type == OpType.Convolution]
    quantised = any(description.quant_info for description in body.extra_tensor_describe)
    if len(inputs) not in (5, 6) or len(convolutions) != 1 or len(body.nodes) > _MAX_OPS or quantised:
        return None
    (position, p), (limit, go, shape, gates, *state) = convolutions[0], inputs
    cell: Cell = "lstm" if len(state) == 2 else "gru"
    if not _is_linear(p) or not all(x.is_static for x in (limit, go, shape)) or shape.meta.shape != (3,):
        return None
    (steps, batch, _), size = b.ints(shape), p.common.output_count // (len(state) + 2)
    if b.numbers(limit) != [steps] or b.numbers(go) != [1] or "NHWC" in (x.layout for x in (gates, *state)):
        return None
    found = _outputs(body)
    reverse = next((way for way in (False, True) if _expected(cell, size, way) == found), None)
    if reverse is None:
        return None
    weight = conv_weight(p)
    if weight.size != (len(state) + 2) * size**2 or len(p.bias) not in (0, p.common.output_count):
        return None

    def shapes(gates: Tensor, steps: int, batch: int, *state: Tensor) -> tuple[Tensor, ...]:
        if gates.numel() != steps * batch * p.common.output_count:
            raise ValueError(f"gates of shape {list(gates.shape)} do not fit {steps} steps of {batch} rows")
        if any(x.numel() not in (size, batch * size) for x in state):
            raise ValueError(f"a state of shape {list(state[0].shape)} does not fit {batch} rows of {size}")
        return *(probe.meta((batch, size)) for _ in state), probe.meta((steps, batch, size))

    weights = {"weight": Stored("weight", weight.reshape(-1, size))}
    weights |= {"bias": Stored("bias", p.bias)} if len(p.bias) else {}
    outer = b.graph_name, b.op_index
    b.graph_name, b.op_index = body.name, position
    name = b.add_layer(Recurrence(cell, reverse), weights)
    b.graph_name, b.op_index = outer
    *last, y = b.call_layer(name, gates, steps, batch, *state, probe=shapes)
    step_shape = [1, batch, size] if cell == "lstm" else [batch, size, 1, 1]
    results = [
        *(b.call(torch.reshape, x, step_shape) for x in last),
        b.call(torch.reshape, y, [steps, *step_shape]),
    ]
    return [shape, gates, *(x.tagged("NCHW") for x in results)]


def _is_linear(p: Any) -> bool:
    if not isinstance(p, Convolution2D) or (c := p.common) is None or p.symmetric_quan is not None:
        return False
    scaled = p.quan_parameter is not None and p.quan_parameter.has_scale_int
    pointwise = set(windows.geometry_of(c).kernel) == {1} and not any((c.pad_x, c.pad_y, *c.pads))
    return pointwise and c.group == 1 and c.output_count > 0 and not (c.relu or c.relu6 or scaled)


def _expected(cell: Cell, size: int, reverse: bool) -> list[Any]:
    step, _, shape, gates, h, c = (_Term(position) for position in range(6))
    zero, one, count = _number(0), _number(1), 4 if cell == "lstm" else 3
    batch = shape.then("SliceTf", one, one)
    time = shape.then("SliceTf", zero, one) - one - step if reverse else step
    start = (batch * time).then("Concat", zero, zero, zero)
    now = gates.then("SliceTf", start, batch.then("Concat", _number(size * count), one, one))
    rows = ("Reshape", (-1, size, 1, 1))
    recalled = h.then(rows).then("Convolution")
    if cell == "lstm":
        i, o, f, candidate = ((now + recalled).then(("Slice", k, 4)) for k in range(4))
        c = i.then("SIGMOID") * candidate.then("TANH") + f.then("SIGMOID") * c.then(rows)
        h, c = (x.then(("Reshape", (1, -1, size))) for x in (c.then("TANH") * o.then("SIGMOID"), c))
        return [one, shape, gates, h, c, h]
    (xz, xr, xc), (hz, hr, hc) = ([x.then(("Slice", k, 3)) for k in range(3)] for x in (now, recalled))
    candidate = (xc + (xr + hr).then("SIGMOID") * hc).then("TANH")
    h = candidate - (xz + hz).then("SIGMOID") * (candidate - h)
    return [one, shape, gates, h, h]


def _outputs(body: SubGraphProto) -> list[_Term | None]:
    terms = {tensor: _Term(position) for position, tensor in enumerate(body.inputs)}
    for op in body.nodes:
        if op.type != OpType.Input:
            operands = tuple(terms.get(tensor, _Term(None)) for tensor in op.input_indexes)
            terms |= {tensor: _term(op, k, operands) for k, tensor in enumerate(op.output_indexes)}
    return [terms.get(tensor) for tensor in body.outputs]


def _term(op: Op, output: int, operands: tuple[_Term, ...]) -> _Term:
    """The op's result, looking through whatever keeps the numbers as they are."""
    first = operands[0] if operands else _Term(None)
    constants = [x.operands[0] for x in operands if x.head == "number"]
    match op.type, op.main:
        case OpType.Const, Blob() as blob if not any(size != 1 for size in blob.dims):
            return _number(blob_array(blob).item())
        case OpType.Identity, _ if len(operands) == 1:
            return first
        case OpType.Unsqueeze, _ if constants and first.head == "number":
            return first
        case OpType.ConvertTensor, TensorConvertInfo(dest=Format.NCHW | Format.NC4HW4):
            return first
        case OpType.BinaryOp, BinaryOp(activation_type=0) as binary:
            folds = binary.op_type.name == "MUL" and len(constants) == 2
            return _number(constants[0] * constants[1]) if folds else _Term(binary.op_type.name, operands)
        case OpType.UnaryOp, UnaryOp() as unary:
            return _Term(unary.op_type.name, operands)
        case OpType.Reshape, Reshape(dim_type=Format.NCHW) as reshape:
            return _Term(("Reshape", tuple(reshape.dims)), operands)
        case OpType.Slice, Slice(axis=1, slice_points=(count,)) as split if (
            split.source_type.name == "TENSORFLOW"
        ):
            return _Term(("Slice", output, count), operands)
        case (OpType.Concat, Axis(axis=0)) | (OpType.SliceTf | OpType.Convolution, _):
            return _Term(op.type.name, operands)
    return _Term(None)


def _number(value: float) -> _Term:
    return _Term("number", (value,))
