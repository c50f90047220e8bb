"""The rules for which stored numbers are parameters, and which of those are fixed tables."""

import contextlib
import re
from collections.abc import Mapping

import numpy as np

from ...format.blobs import blob_array
from ...format.errors import MNNError
from ...format.schema import BinaryOpOperation as Binary
from ...format.schema import Blob, DataType, Op, OpType, UnaryOp
from ...format.schema import UnaryOpOperation as Unary
from ...graph.traits import Trait, has
from . import numbers, tables
from .uses import SCALINGS, SHIFTS, Uses, operation, other_operand

# The names that frameworks give to parameters, to buffers, to literals in the source, and to anything.
_PARAMETER = re.compile(r"(?i)(^|[^a-z])(weights?|bias(es)?|gain|gamma|beta)[\d_:]*$|\.[wb]_\d+(_|$)")
_BUFFER = re.compile(
    r"(?i)(^|[^a-z])(?<!log_)(means?|i?std|stddev|var|variances?|window|freqs?|anchors?|priors?|grid)[\d_:]*$"
)
_LITERAL = re.compile(r"/Constant(_\d+)?_output_0$")
_SCALAR_LITERAL = re.compile(r"(?i)constant|/[xy](_\d+)?$|(^|[^a-z])eps")
_ANONYMOUS = re.compile(r"(?i)^[a-z_]*\d*$(?<![a-z_])|::|_output_\d+$|const")
_ROUNDINGS = (Unary.ROUND, Unary.FLOOR, Unary.CEIL)


def is_parameter(uses: Uses, op: Op, data: np.ndarray) -> bool:
    """Whether a Const is a parameter whatever reads it. One that an op takes as its weight is one anyway."""
    if data.dtype != np.float32 or not data.size:
        return False
    if op.type == OpType.TrainableParam or uses.marks(op) & {"trains", "fixed"}:
        return True
    if not uses.declares_outputs and not any(uses.readers[tensor] for tensor in op.output_indexes):
        return False  # It is an output only because nothing reads it, as prior boxes are.
    if data.size == 1:
        return _is_learned_scalar(uses, op, data.item())
    return looks_learned(data) or is_untrained_vector(uses, op)


def looks_learned(data: np.ndarray) -> bool:
    """Tell weights from grids, anchors and masks that hold only round numbers or infinities."""
    if not np.isfinite(data).all():
        return False
    if data.min() == data.max():
        return data.ndim == 1 and data.flat[0] in (0, 1)  # A bias or a gain that has not been trained yet.
    return any(np.fmod(part, 0.5).any() for part in np.array_split(data.reshape(-1), 1 + data.size // 65536))


def is_plain_scalar(uses: Uses, op: Op) -> bool:
    """Whether a Const is one number that is only added to, or multiplied with, what varies."""
    if op.type != OpType.Const or not isinstance(op.main, Blob) or any(size != 1 for size in op.main.dims):
        return False
    return _only_shifts_or_scales(uses, op)


def is_untrained_vector(uses: Uses, op: Op) -> bool:
    """Whether a Const is a gain or a bias that still holds one number, so that only its name tells."""
    if (
        op.type != OpType.Const
        or not isinstance(op.main, Blob)
        or sum(size > 1 for size in op.main.dims) != 1
    ):
        return False
    if not _PARAMETER.search(uses.name_of(op)) or not _only_shifts_or_scales(uses, op):
        return False
    data = blob_array(op.main)
    is_even = data.dtype == np.float32 and data.size > 1 and -np.inf < data.min() == data.max() < np.inf
    return bool(is_even) and not looks_learned(data)


def _only_shifts_or_scales(uses: Uses, op: Op) -> bool:
    consumers = list(uses.consumers(op))
    return bool(consumers) and all(
        operation(reader) in (*SHIFTS, *SCALINGS) and other_operand(reader, tensor) in uses.varying
        for reader, tensor in consumers
    )


def is_fixed(uses: Uses, op: Op, arrays: Mapping[str, np.ndarray]) -> bool:
    """Whether the parameters that ``op`` holds, by field, are a table that training must leave alone."""
    if marks := uses.marks(op) & {"trains", "fixed"}:
        return "fixed" in marks
    if op.type == OpType.TrainableParam:
        return False
    if "" in arrays:
        return _is_fixed_constant(uses, op, arrays[""])
    if op.type == OpType.Scale:
        scale = arrays["scale_data"]
        return _reads_raw(uses, op) and bool((scale != 1).any()) and numbers.are_written(scale)
    if "weight" not in arrays or ("bias" in arrays and arrays["bias"].any()):
        return False
    weight = arrays["weight"]
    mixes_colours = (
        weight.shape[1:] == (3, 1, 1) and len(weight) <= 3 and weight.any() and _reads_raw(uses, op)
    )
    return bool(mixes_colours and numbers.are_written(weight)) or tables.is_filter(weight)


def _is_learned_scalar(uses: Uses, op: Op, value: float) -> bool:
    name, half = uses.name_of(op), _is_half(op)
    if not np.isfinite(value) or _SCALAR_LITERAL.search(name) or _BUFFER.search(name):
        return False
    named = bool(_PARAMETER.search(name))
    # An exporter only keeps a name for what the model stores, so then fewer digits are proof enough.
    typed = _ANONYMOUS.search(name) and not half and numbers.digits(value) < 5
    if not named and (typed or numbers.is_formula(value, half)):
        return False
    if not is_plain_scalar(uses, op) or any(_is_beside_rounding(uses, *use) for use in uses.consumers(op)):
        return False
    return named or not _standardises(uses, op, np.array([value], np.float32))


def _is_beside_rounding(uses: Uses, reader: Op, tensor: int) -> bool:
    """Whether a scalar is the scale of an activation: it is applied to integers, or on the way to them."""
    before, after = uses.writer(other_operand(reader, tensor)), reader
    for _ in range(3):
        if _rounds(before) and not uses.raw.issuperset(before.input_indexes):
            return True
        after = next((op for op, _ in uses.consumers(after)), Op(type=OpType.Input))
        if _rounds(after) and after.type != OpType.Cast:
            return True
        if operation(before) in SHIFTS or before.type in (OpType.ReLU6, OpType.MatMul):
            before = uses.writer(next((i for i in before.input_indexes if i in uses.varying), -1))
        if operation(after) not in SHIFTS and after.type != OpType.ReLU6:
            after = Op(type=OpType.Input)
    return False


def _rounds(op: Op) -> bool:
    casts = op.type in (OpType.Cast, OpType.FloatToInt8, OpType.DynamicQuant)
    return casts or (isinstance(op.main, UnaryOp) and op.main.op_type in _ROUNDINGS)


def _is_fixed_constant(uses: Uses, op: Op, values: np.ndarray) -> bool:
    if values.size < 2:
        return False
    name, readers = uses.name_of(op), [reader for reader, _ in uses.consumers(op)]
    if any(has(reader.type, Trait.CONVOLVES) for reader in readers) and values.ndim > 1:
        return tables.is_filter(values)
    if _BUFFER.search(name) or tables.is_table(values):
        return True
    if _PARAMETER.search(name) or not all(has(reader.type, Trait.ELEMENTWISE) for reader in readers):
        return False
    if _LITERAL.search(name) or _standardises(uses, op, values):
        return True
    untrained = values.min() == values.max()
    return not untrained and (numbers.are_written(values, _is_half(op)) or tables.is_grid(values))


def _standardises(uses: Uses, op: Op, values: np.ndarray) -> bool:
    """Whether a constant is the mean or the deviation of an input. A learned affine map scales first."""
    is_picture = values.ndim > 2 and 3 in (values.shape[-1], values.shape[-3]) and values.min() >= 0
    if values.squeeze().ndim > 1 and not is_picture:
        return False
    for reader, tensor in uses.consumers(op):
        if (kind := operation(reader)) not in (*SHIFTS, *SCALINGS):
            continue
        x = other_operand(reader, tensor)
        before, raw, is_second = uses.writer(x), x in uses.raw, reader.input_indexes[1] == tensor
        if kind in SCALINGS:
            shift = _operand_of(uses, before, SHIFTS)
            centred = shift is not None and (raw or _BUFFER.search(uses.name_of(shift)))
            if values.min() > 0 and (centred or (raw and is_second and kind != Binary.MUL)):
                return True
        elif raw and kind == Binary.SUB and is_second:
            return True
        elif raw:
            # Either -mean before 1 / deviation, or -mean / deviation after it.
            after = next((_operand_of(uses, op, SCALINGS) for op, _ in uses.consumers(reader)), None)
            scale = _values(_operand_of(uses, before, SCALINGS))
            if _values(after).min() > 0 or (1 < scale.size <= 4 and numbers.are_written(scale)):
                return True
    return False


def _operand_of(uses: Uses, op: Op, operations: tuple[Binary, ...]) -> Op | None:
    """The Const that ``op`` reads, if it is one of these operations."""
    return (
        next(filter(None, map(uses.stored, op.input_indexes)), None) if operation(op) in operations else None
    )


def _values(op: Op | None) -> np.ndarray:
    """The first few numbers of a Const, or a lone 0."""
    with contextlib.suppress(MNNError):
        if op is not None and op.main.data_type in (DataType.DT_FLOAT, DataType.DT_HALF):
            values = blob_array(op.main).flat[:1024]
            return values if values.size else np.zeros(1)
    return np.zeros(1)


def _reads_raw(uses: Uses, op: Op) -> bool:
    return not uses.raw.isdisjoint(op.input_indexes[:1])


def _is_half(op: Op) -> bool:
    return isinstance(op.main, Blob) and op.main.data_type == DataType.DT_HALF
