"""The single steps by which a file rebuilds a weight, on arrays."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from ...format.blobs import blob_array
from ...format.schema import Axis, Blob, DataType, Op, OpType
from ...format.schema import BinaryOpOperation as Binary
from ...graph.traits import Trait, has
from .. import probe
from ..quantized.casts import scale_and_zero
from ..values import Value
from .uses import SCALINGS, SHIFTS, Uses, other_operand

BYTES = (DataType.DT_INT8, DataType.DT_UINT8)
FLOATS = (DataType.DT_FLOAT, DataType.DT_HALF, DataType.DT_DOUBLE)

_ARITHMETIC = {Binary.ADD: np.add, Binary.SUB: np.subtract, Binary.MUL: np.multiply}


@dataclass(frozen=True)
class Step:
    """Arithmetic with an array that broadcasts against the weight, or a new shape or order of its axes."""

    operation: Binary | Literal["reshape", "permute"]
    operand: np.ndarray
    is_reversed: bool = False
    const: int | None = None
    """The position of the Const that holds the operand."""

    @property
    def moves(self) -> bool:
        return isinstance(self.operation, str)

    def apply(self, x: np.ndarray, operand: np.ndarray | None = None) -> np.ndarray:
        """The result, which may be ``x`` overwritten. ``operand`` takes the place of the step's own."""
        if isinstance(self.operation, str):
            axes = self.operand.tolist()
            return x.reshape(axes) if self.operation == "reshape" else x.transpose(axes)
        operand = self.operand if operand is None else operand.reshape(self.operand.shape)
        left, right = (operand, x) if self.is_reversed else (x, operand)
        return _ARITHMETIC.get(self.operation, np.divide)(left, right, out=x)


def move(uses: Uses, op: Op, shape: tuple[int, ...]) -> Step | None:
    """What an op with stored settings does to the axes of a tensor of this shape, if that is all it does."""
    p, like = op.main, np.broadcast_to(0, shape)
    given = [uses.writer(tensor) for tensor in op.input_indexes[1:2]]
    if any(const.type != OpType.Const for const in given):
        return None
    numbers = [int(x) for const in given for x in blob_array(const.main).flat[:16]]
    axes = tuple(getattr(p, "squeeze_dims", ()) or numbers)
    match op.type:
        case OpType.Permute | OpType.Transpose if order := numbers or list(getattr(p, "dims", [])):
            return Step("permute", np.array(order))
        case OpType.Reshape:
            like = like.reshape(numbers if given else p.dims)
        case OpType.Unsqueeze | OpType.ExpandDims if axes:
            like = np.expand_dims(like, axes)
        case OpType.Squeeze:
            like = like.squeeze(axes or None)
        case _:
            return None
    return Step("reshape", np.array(like.shape, int))


def picks_rows(uses: Uses, op: Op) -> bool:
    """Whether ``op`` is a Gather that looks the model's input up along axis 0."""
    if op.type not in (OpType.Gather, OpType.GatherV2) or uses.varying.isdisjoint(op.input_indexes[1:2]):
        return False
    if isinstance(op.main, Axis):
        return op.main.axis == 0
    axis = [uses.stored(tensor) for tensor in op.input_indexes[2:3]]
    return all(const is not None and not blob_array(const.main).any() for const in axis)


def arithmetic(uses: Uses, op: Op, tensor: int, shape: tuple[int, ...], gather: Op | None) -> Step | None:
    """A BinaryOp on ``tensor``, if its other operand is stored, or is looked up beside the rows."""
    source, reshapes = uses.writer(other_operand(op, tensor)), []
    for _ in range(4):
        widens = source.type == OpType.Cast and source.main.dst_t in (*FLOATS, DataType.DT_INT32)
        if widens or has(source.type, Trait.RESHAPES):
            reshapes += [] if widens else [source]
            source = uses.writer(source.input_indexes[0])
    by_row = gather and picks_rows(uses, source) and source.input_indexes[1] == gather.input_indexes[1]
    source = uses.writer(source.input_indexes[0]) if by_row else source
    if source.type != OpType.Const or not isinstance(source.main, Blob):
        return None
    operand = blob_array(source.main).astype(np.float32)
    if by_row:
        if operand.shape != ((shape[0],) if reshapes else (shape[0], 1)):
            return None
        operand = operand.reshape(-1, 1)
    elif gather:
        if operand.size > 1 and (reshapes or operand.shape != shape[1:]):
            return None
        operand = operand.squeeze()
    else:
        for reshape in reversed(reshapes):
            if (step := move(uses, reshape, operand.shape)) is None:
                return None
            operand = step.apply(operand)
    is_reversed, kind = op.input_indexes[0] != tensor, op.main.op_type
    fits = np.broadcast_shapes(operand.shape, shape) == shape
    is_whole = kind in SHIFTS and operand.size == np.prod(shape)  # Then it is another weight.
    if not fits or is_whole or (is_reversed and kind in SCALINGS and kind != Binary.MUL):
        return None
    return Step(kind, operand, is_reversed, uses.writers[source.output_indexes[0]])


def dequantizing(op: Op, codes: Blob, shape: tuple[int, ...], is_nhwc: bool, on_rows: bool) -> list[Step]:
    """The two steps of an Int8ToFloat."""
    dtype = torch.uint8 if codes.data_type == DataType.DT_UINT8 else torch.int8
    like = Value(probe.meta(shape, dtype), "NHWC" if is_nhwc else "NCHW", exact=not on_rows)
    scale, zero = (x.numpy() for x in scale_and_zero(op.main, like))
    if codes.data_type not in BYTES or (on_rows and scale.size + zero.size > 2):
        raise ValueError("not a weight")
    return [Step(Binary.SUB, zero), Step(Binary.MUL, scale)]
