"""The wire layout of each record, worked out from its annotations for the reader and the writer."""

import dataclasses
import enum
import struct
from functools import cache
from types import UnionType
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from . import schema
from .schema.record import ByteEnum, OpenEnum, Table, array_dtype

PARAMETERS: dict[int, type[Table]] = {
    number: getattr(schema, name) for number, name in enumerate(schema.PARAMETER_NAMES, 1)
}


class Kind(enum.Enum):
    SCALAR, NUMBERS, ARRAY, STRING, STRINGS, TABLE, TABLES, UNION = range(8)


class Slot(NamedTuple):
    """One field on the wire. A union keeps its table's number in the slot before ``number``."""

    name: str
    number: int
    default: Any
    kind: Kind
    element: Any = None
    """The Python type of a scalar, the dtype of an array, or the class of a table."""
    code: str = "I"
    """The ``struct`` code of a scalar or of each number."""
    required: bool = False


_SLOTS: dict[type[Table], tuple[Slot, ...]] = {}


def slots(table: type[Table]) -> tuple[Slot, ...]:
    """The fields of ``table`` in slot order."""
    if table in _SLOTS:
        return _SLOTS[table]
    hints = get_type_hints(table, include_extras=True)
    found: list[Slot] = []
    for field in dataclasses.fields(table):  # type: ignore[arg-type]
        wire = _wire_type(hints[field.name])
        number = (found[-1].number + 1 if found else 0) + (wire[0] is Kind.UNION)
        found.append(Slot(field.name, number, field.default, *wire))
    return _SLOTS.setdefault(table, tuple(found))


@cache
def scalar(code: str) -> struct.Struct:
    """The little-endian codec of one scalar."""
    return struct.Struct("<" + code)


def _wire_type(hint: Any) -> tuple[Any, ...]:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        if args[1] == "union":
            return (Kind.UNION,)
        return (Kind.STRING, str, "I", True) if args[1] == "required" else (Kind.SCALAR, *args)
    if origin is tuple:
        return Kind.NUMBERS, *_wire_type(args[0])[1:]
    if origin is list:
        return (Kind.STRINGS if args[0] is str else Kind.TABLES), args[0]
    if origin is UnionType:
        return Kind.TABLE, args[0]
    if origin is not None:
        return Kind.ARRAY, array_dtype(hint).newbyteorder("<")
    if hint is str:
        return Kind.STRING, str
    if issubclass(hint, OpenEnum):
        return Kind.SCALAR, hint, "b" if issubclass(hint, ByteEnum) else "i"
    return Kind.SCALAR, hint, {int: "i", float: "f", bool: "?"}[hint]
