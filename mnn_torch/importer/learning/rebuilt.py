"""Weights that a file keeps as integers, and turns into floats with ops of its own.

Such a chain is a Const, a cast, an optional shift, a scaling and another optional shift. In an embedding
a Gather comes first, and the arithmetic is done on the rows that it picked.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from ...format.blobs import blob_array
from ...format.errors import MNNError
from ...format.schema import Axis, Blob, CastParam, DataFormat, DataType, Op, OpType, TensorConvertInfo
from ...format.schema import BinaryOpOperation as Binary
from ...graph.origins import Origin
from ...graph.traits import Trait, has
from .. import probe
from ..quantized.casts import scale_and_zero
from ..values import Value
from . import roles, tables
from .uses import SCALINGS, SHIFTS, Uses, operation, other_operand

_BYTES = (DataType.DT_INT8, DataType.DT_UINT8)
_FLOATS = (DataType.DT_FLOAT, DataType.DT_HALF, DataType.DT_DOUBLE)
_GATHERS = (OpType.Gather, OpType.GatherV2)
_WEIGHING = (OpType.MatMul, OpType.BatchMatMul, OpType.LSTM, OpType.RNN, OpType.RNNSequenceGRU)
_ARITHMETIC = {Binary.ADD: np.add, Binary.SUB: np.subtract, Binary.MUL: np.multiply}
_LONGEST, _MOST_READERS = 12, 8


@dataclass(frozen=True)
class Step:
    """Arithmetic with a number, or with an array that broadcasts against the weight."""

    operation: Binary
    operand: np.ndarray
    is_reversed: bool = False
    const: int | None = None
    """The position of the Const that holds the operand."""


@dataclass(frozen=True)
class Chain:
    """The ops that rebuild one weight, by position."""

    codes: int
    ops: tuple[int, ...]
    gather: int | None
    shape: tuple[int, ...]
    steps: tuple[Step, ...]
    is_nhwc: bool
    is_table: bool = False
    """Whether this or another chain looks rows up in the same weight."""

    @property
    def origin(self) -> int:
        """The op that a Const of the floats would take the place of."""
        return self.codes if self.is_table else self.ops[-1]

    @np.errstate(all="ignore")
    def apply(self, codes: np.ndarray, operands: Mapping[int | None, np.ndarray] | None = None) -> np.ndarray:
        """The weight that ``codes`` stand for. ``operands`` take the place of some Consts."""
        weight = codes.astype(np.float32).reshape(self.shape)
        for step in self.steps:
            operand = (operands or {}).get(step.const, step.operand).reshape(step.operand.shape)
            left, right = (operand, weight) if step.is_reversed else (weight, operand)
            _ARITHMETIC.get(step.operation, np.divide)(left, right, out=weight)
        return weight

    def weight(self, uses: Uses) -> np.ndarray:
        return self.apply(blob_array(uses.ops[self.codes].main))


def find_chains(uses: Uses) -> dict[int, Chain]:
    """The chains of a graph, by the position of their last op."""
    chains: dict[int, Chain] = {}
    quantised = {item.index for item in uses.described if item.quant_info or item.blob}
    for position, op in enumerate(uses.ops):
        p = op.main
        if op.type != OpType.Const or not isinstance(p, Blob) or len(op.output_indexes) != 1:
            continue
        if p.data_type in _BYTES or (p.data_type == DataType.DT_INT32 and len(p.int32s) > 1):
            chains |= {chain.ops[-1]: chain for chain in _chains_from(uses, position, quantised)}
    return chains


def chains_by_origin(graphs: Iterable[Uses]) -> dict[Origin, list[Chain]]:
    """The chains behind each parameter that may be a rebuilt weight."""
    found = defaultdict(list)
    for uses in graphs:
        for chain in find_chains(uses).values():
            found[Origin(uses.name, chain.origin, "")].append(chain)
    return dict(found)


def _chains_from(uses: Uses, codes: int, quantised: set[int]) -> list[Chain]:
    readers, chains = uses.readers[uses.ops[codes].output_indexes[0]], []
    for start in readers[:_MOST_READERS]:
        with contextlib.suppress(
            MNNError, ValueError, IndexError, AttributeError
        ):  # A lowering will say why.
            chain = _follow(uses, codes, start)
            if chain and quantised.isdisjoint(uses.ops[i].output_indexes[0] for i in chain.ops):
                chains.append(chain)
    dense = [chain for chain in chains if chain.gather is None]
    if len(dense) == len(chains):
        return dense
    # A table takes the place of its integers, so all their readers have to mean the same by them.
    forms = {(x.shape, *((y.operation, y.is_reversed, y.operand.tobytes()) for y in x.steps)) for x in chains}
    return (
        [replace(x, is_table=True) for x in chains]
        if (len(chains), len(forms)) == (len(readers), 1)
        else dense
    )


def is_weight(uses: Uses, chain: Chain, weight: np.ndarray) -> bool:
    """Whether a chain's result is learned, and not a mask or a ramp."""
    codes = uses.ops[chain.codes].main
    if weight.size < 2 or not np.isfinite(weight).all():
        return False
    marks = uses.marks(uses.ops[chain.origin])
    if marks & {"trains", "fixed"} or (chain.is_table and codes.data_type in _BYTES):
        return True
    readers = [reader for reader, _ in uses.consumers(uses.ops[chain.ops[-1]])]
    multiplied = any(has(op.type, Trait.CONVOLVES) or op.type in _WEIGHING for op in readers)
    if codes.data_type in _BYTES and multiplied:
        return True
    return bool(weight.min() < weight.max()) and roles.looks_learned(weight) and not tables.is_table(weight)


def _path(uses: Uses, tensor: int, position: int) -> Iterator[tuple[int, Op, int]]:
    """The position, the op and the tensor that it reads, for as long as each result has one reader."""
    for _ in range(_LONGEST):
        op = uses.ops[position]
        if len(op.output_indexes) != 1 or uses.writers[op.output_indexes[0]] != position:
            return
        yield position, op, tensor
        tensor = op.output_indexes[0]
        if len(readers := uses.readers[tensor]) != 1 or readers[0] <= position:
            return
        position = readers[0]


def _follow(uses: Uses, codes: int, start: int) -> Chain | None:
    const = uses.ops[codes]
    shape, is_nhwc = tuple(const.main.dims), const.main.data_format == DataFormat.NHWC
    found, gather, is_float = None, None, False
    passed: list[int] = []
    steps: list[Step] = []
    for position, op, tensor in _path(uses, const.output_indexes[0], start):
        p, scaled = op.main, any(step.operation in SCALINGS for step in steps)
        passed.append(position)
        if operation(op) in (*SHIFTS, *SCALINGS) and not p.activation_type:
            step = _step(uses, op, tensor, shape, gather)
            if step is None or (step.operation in SCALINGS and (scaled or not is_float)):
                break
            if scaled and gather is not None and step.operand.ndim == 1 and step.operand.size > 1:
                break  # A number for each feature is the next layer's.
            steps.append(step)
        elif op.input_indexes[0] != tensor or scaled:
            break
        elif op.type == OpType.Cast and isinstance(p, CastParam) and not is_float:
            if not (is_float := p.dst_t in _FLOATS) and p.dst_t != DataType.DT_INT32:
                break
        elif op.type == OpType.Int8ToFloat and not steps and not is_float and len(passed) > 1:
            # Straight after its Const it is a QuantizedConstant, which stays on its grid.
            steps = _dequantizing(op, const.main, shape, is_nhwc, gather is not None)
            return Chain(codes, tuple(passed), gather, shape, tuple(steps), is_nhwc)
        elif op.type in _GATHERS and len(passed) == 1 and len(shape) == 2 and _picks_rows(uses, op):
            gather = position
        elif op.type == OpType.ConvertTensor and isinstance(p, TensorConvertInfo):
            if (p.dest == DataFormat.NHWC) != is_nhwc and (gather is not None or len(shape) > 2):
                break
            is_nhwc = p.dest == DataFormat.NHWC
            continue
        elif op.type == OpType.Reshape and gather is None and not steps and not is_nhwc:
            given = uses.stored(op.input_indexes[-1]) if len(op.input_indexes) > 1 else None
            dims = blob_array(given.main).ravel().tolist() if given else p.dims
            shape = np.broadcast_to(0, shape).reshape(dims).shape
            continue
        else:
            break
        if is_float:
            found = Chain(codes, tuple(passed), gather, shape, tuple(steps), is_nhwc)
        if scaled:
            break
    return found


def _picks_rows(uses: Uses, op: Op) -> bool:
    """Whether a Gather looks the model's input up along axis 0."""
    if len(op.input_indexes) < 2 or op.input_indexes[1] not in uses.varying:
        return False
    if isinstance(op.main, Axis):
        return op.main.axis == 0
    axis = [uses.stored(tensor) for tensor in op.input_indexes[2:3]]
    return all(const is not None and not blob_array(const.main).any() for const in axis)


def _step(uses: Uses, op: Op, tensor: int, shape: tuple[int, ...], gather: int | None) -> Step | None:
    """The arithmetic of a BinaryOp, if its other operand is stored, or is looked up beside the rows."""
    source, reshaped = uses.writer(other_operand(op, tensor)), False
    for _ in range(4):
        if source.type == OpType.Cast or has(source.type, Trait.RESHAPES):
            reshaped |= source.type != OpType.Cast
            source = uses.writer(source.input_indexes[0])
    by_row = gather is not None and source.type in _GATHERS and _picks_rows(uses, source)
    if by_row and source.input_indexes[1] == uses.ops[gather].input_indexes[1]:  # type: ignore[index]
        source = uses.writer(source.input_indexes[0])
    if source.type != OpType.Const or not isinstance(source.main, Blob):
        return None
    operand = blob_array(source.main).astype(np.float32)
    if by_row:
        if operand.shape != ((shape[0],) if reshaped else (shape[0], 1)):
            return None
        operand = operand.reshape(-1, 1)
    elif operand.size > 1 and (reshaped or (gather is not None and operand.shape != shape[1:])):
        return None
    elif gather is not None:
        operand = operand.squeeze()
    is_reversed, kind = op.input_indexes[0] != tensor, op.main.op_type
    fits = np.broadcast_shapes(operand.shape, shape) == shape
    is_whole = kind in SHIFTS and operand.size == np.prod(shape)  # Then it is another weight.
    if not fits or is_whole or (is_reversed and kind in SCALINGS and kind != Binary.MUL):
        return None
    return Step(kind, operand, is_reversed, uses.writers[source.output_indexes[0]])


def _dequantizing(op: Op, codes: Blob, shape: tuple[int, ...], is_nhwc: bool, on_rows: bool) -> list[Step]:
    dtype = torch.uint8 if codes.data_type == DataType.DT_UINT8 else torch.int8
    like = Value(probe.meta(shape, dtype), "NHWC" if is_nhwc else "NCHW", exact=not on_rows)
    scale, zero = (x.numpy() for x in scale_and_zero(op.main, like))
    if codes.data_type not in _BYTES or (on_rows and scale.size + zero.size > 2):
        raise ValueError("not a weight")
    return [Step(Binary.SUB, zero), Step(Binary.MUL, scale)]
