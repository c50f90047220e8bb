"""Weights that a file keeps as integers, and turns into floats with ops of its own.

Such a chain is a Const, a cast, an optional shift, a scaling and another optional shift, with any
reshapes before the scaling. In an embedding a Gather comes first, and the rest is done on its rows.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...format.blobs import blob_array
from ...format.errors import MNNError
from ...format.schema import Blob, CastParam, DataFormat, DataType, Op, OpType, TensorConvertInfo
from ...graph.origins import Origin
from ...graph.traits import Trait, has
from . import roles, tables
from .steps import BYTES, FLOATS, Step, arithmetic, dequantizing, move, picks_rows
from .uses import SCALINGS, SHIFTS, Uses, operation

_WEIGHING = (OpType.MatMul, OpType.BatchMatMul, OpType.LSTM, OpType.RNN, OpType.RNNSequenceGRU)
_LONGEST, _MOST_READERS = 12, 8


@dataclass(frozen=True)
class Chain:
    """The ops that rebuild one weight, by position."""

    codes: int
    ops: tuple[int, ...]
    gather: int | None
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
        weight = codes.astype(np.float32)
        for step in self.steps:
            weight = step.apply(weight, (operands or {}).get(step.const))
        return np.ascontiguousarray(weight)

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
        if p.data_type in BYTES or (p.data_type == DataType.DT_INT32 and len(p.int32s) > 1):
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
    forms = {tuple((y.operation, y.is_reversed, y.operand.tobytes()) for y in x.steps) for x in chains}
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
    if marks & {"trains", "fixed"} or (chain.is_table and codes.data_type in BYTES):
        return True
    readers = [reader for reader, _ in uses.consumers(uses.ops[chain.ops[-1]])]
    multiplied = any(has(op.type, Trait.CONVOLVES) or op.type in _WEIGHING for op in readers)
    if codes.data_type in BYTES and multiplied:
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
    like, is_nhwc = np.broadcast_to(0, const.main.dims), const.main.data_format == DataFormat.NHWC
    found, gather, kind = None, None, const.main.data_type
    passed: list[int] = []
    steps: list[Step] = []
    for position, op, tensor in _path(uses, const.output_indexes[0], start):
        p, scaled = op.main, any(step.operation in SCALINGS for step in steps)
        passed.append(position)
        if operation(op) in (*SHIFTS, *SCALINGS) and not p.activation_type and kind not in BYTES:
            step = arithmetic(uses, op, tensor, like.shape, None if gather is None else uses.ops[gather])
            if step is None or (step.operation in SCALINGS and (scaled or kind not in FLOATS)):
                break
            if scaled and gather is not None and step.operand.ndim == 1:
                break  # A number for each feature is the next layer's.
            steps.append(step)
        elif op.input_indexes[0] != tensor or scaled:
            break
        elif op.type == OpType.Cast and isinstance(p, CastParam) and kind not in FLOATS:
            if (kind := p.dst_t) not in (*FLOATS, DataType.DT_INT32):
                break
        elif op.type == OpType.Int8ToFloat and kind in BYTES and len(passed) > 1:
            # Straight after its Const it is a QuantizedConstant, which stays on its grid.
            steps += dequantizing(op, const.main, like.shape, is_nhwc, gather is not None)
            return Chain(codes, tuple(passed), gather, tuple(steps), is_nhwc)
        elif len(passed) == 1 and like.ndim == 2 and picks_rows(uses, op):
            gather = position
        elif op.type == OpType.ConvertTensor and isinstance(p, TensorConvertInfo):
            if (p.dest == DataFormat.NHWC) != is_nhwc and (gather is not None or like.ndim > 2):
                break
            is_nhwc = p.dest == DataFormat.NHWC
            continue
        elif gather is None and (step := move(uses, op, like.shape)):
            like = step.apply(like)
            steps.append(step)
            continue
        else:
            break
        if kind in FLOATS:
            found = Chain(codes, tuple(passed), gather, tuple(steps), is_nhwc)
        if scaled:
            break
    return found
