"""Records to bytes."""

import struct
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers.builder import BuilderSizeError

from .errors import MNNError
from .graphs import label
from .schema import Net, Op, Table, UnknownParameter
from .slots import PARAMETERS, Kind, Slot, scalar, slots

_PARAMETER_NUMBERS = {table: number for number, table in PARAMETERS.items()}
_PREPEND = {"b": "Int8", "?": "Bool", "i": "Int32", "I": "Uint32", "f": "Float32"}


def write(net: Net) -> bytes:
    """Serialise a model. Defaults and empty vectors are left out, as MNN's own tools do.

    >>> from mnn_torch.format import read
    >>> read(write(Net(tensor_name=["x"])))
    Net(tensor_name=['x'])
    """
    return bytes(write_view(net))


def write_view(net: Net) -> memoryview:
    """The same without the last copy, for large models."""
    room = -(-_room_for(net) // 16) * 16  # It is filled from the end, so this keeps arrays aligned.
    builder = flatbuffers.Builder(min(room, flatbuffers.Builder.MAX_BUFFER_SIZE))
    try:
        builder.Finish(_table(builder, net))
    except BuilderSizeError:
        raise MNNError("a model file holds at most 2 GiB; keep the weights in a side file") from None
    return memoryview(builder.Bytes)[builder.Head() :].toreadonly()


def _room_for(record: Table) -> int:
    """Enough for most records. A builder that runs out doubles its buffer, and holds both for a moment."""
    size = 128
    for value in vars(record).values():
        for item in value if isinstance(value, list) else (value,):
            if isinstance(item, np.ndarray):
                size += item.nbytes
            elif isinstance(item, Table):
                size += _room_for(item)
            elif isinstance(item, str | tuple) and item:
                size += 16 + len(item) * (1 if isinstance(item, str) else 4)
    return size


def _table(builder: flatbuffers.Builder, record: Table) -> int:
    if record.unknown_fields:
        what = label(record) if isinstance(record, Op) else type(record).__name__
        raise MNNError(f"cannot store {what}: a newer MNN's {record.unknown_fields[0]} would be lost")
    fields = slots(type(record))
    scalars: list[tuple[int, str, Any]] = []
    offsets: list[tuple[int, int]] = []
    for slot in fields:
        value = getattr(record, slot.name)
        try:
            if slot.kind is Kind.SCALAR:
                # Compared as bytes, so that -0.0 is not taken for the default.
                if scalar(slot.code).pack(value) != scalar(slot.code).pack(slot.default):
                    scalars.append((slot.number, slot.code, slot.element(value)))
            elif value is not None and (offset := _value(builder, slot, value)):
                offsets.append((slot.number, offset))
                if slot.kind is Kind.UNION:
                    scalars.append((slot.number - 1, "b", _PARAMETER_NUMBERS[type(value)]))
        except (struct.error, OverflowError, TypeError, ValueError) as error:
            raise MNNError(f"cannot store {type(record).__name__}.{slot.name}: {error}") from error
    builder.StartObject(fields[-1].number + 1 if fields else 0)
    for number, offset in offsets:
        builder.PrependUOffsetTRelativeSlot(number, offset, 0)
    for number, code, value in scalars:
        getattr(builder, "Prepend" + _PREPEND[code])(value)
        builder.Slot(number)
    return int(builder.EndObject())


def _value(builder: flatbuffers.Builder, slot: Slot, value: Any) -> int:
    """Write a string, vector or table and return its offset, or 0 when it is left out."""
    if isinstance(value, UnknownParameter):
        raise ValueError(f"parameter table {value.number} is not one of MNN 3.6.1's")
    if slot.kind is Kind.UNION:
        if type(value) not in _PARAMETER_NUMBERS:
            raise TypeError(f"{type(value).__name__} is not an op's parameter table")
        return _table(builder, value)
    if slot.kind is Kind.TABLE:
        return _element(builder, slot, value)
    if slot.kind is Kind.STRING:
        return _element(builder, slot, value) if value or slot.required else 0
    if slot.kind is Kind.ARRAY:
        if isinstance(value, bytes | bytearray):
            value = np.frombuffer(value, slot.element)
        array = np.asarray(value, slot.element).ravel()
        return int(builder.CreateNumpyVector(array)) if array.size else 0
    if not len(value):
        return 0
    if slot.kind is Kind.NUMBERS:
        packed = struct.pack(f"<{len(value)}{slot.code}", *value)
        return int(builder.CreateNumpyVector(np.frombuffer(packed, "<" + slot.code)))
    elements = [_element(builder, slot, item) for item in value]
    builder.StartVector(4, len(elements), 4)
    for element in reversed(elements):
        builder.PrependUOffsetTRelative(element)
    return int(builder.EndVector())


def _element(builder: flatbuffers.Builder, slot: Slot, value: Any) -> int:
    if not isinstance(value, slot.element):
        raise TypeError(f"expected {slot.element.__name__}, got {type(value).__name__}")
    if isinstance(value, str):
        return int(builder.CreateString(value, errors="surrogateescape"))
    return _table(builder, value)
