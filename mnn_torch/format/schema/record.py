"""How a FlatBuffers table is declared: a dataclass whose fields, in slot order, carry their wire types.

=====================  ==============================================================
``int``, ``float``     32-bit scalars; ``Int8`` and ``UInt32`` for the others
``tuple[int, ...]``    a short structural vector, read into Python numbers
``NDArray[np.int8]``   a payload vector, read as a view of the file
``list[X]``            a vector of tables or strings
``X | None``           a sub-table
=====================  ==============================================================
"""

import dataclasses
import enum
import inspect
from collections.abc import Sequence
from typing import Annotated, Any, Self, dataclass_transform, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

Int8 = Annotated[int, "b"]
UInt32 = Annotated[int, "I"]
Int64 = Annotated[int, "q"]
Key = Annotated[str, "required"]

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Extent = tuple[Int64, ...]
"""Where a record's data lies in the side file: an offset, then the size of each consecutive part."""

FloatArray = NDArray[np.float32]
IntArray = NDArray[np.int32]
Int8Array = NDArray[np.int8]
UInt8Array = NDArray[np.uint8]

EMPTY: Any = object()
"""As a default: a new empty list, or an empty array of the field's type."""


def float32(value: float) -> float:
    """The nearest float32, which is what a file would hold."""
    return float(np.float32(value))


def array_dtype(annotation: Any) -> np.dtype[Any]:
    """The element type of an ``NDArray[...]`` annotation."""
    element = get_args(annotation)[-1]
    return np.dtype(get_args(element)[0] if get_args(element) else element)


class OpenEnum(enum.IntEnum):
    """A 32-bit enum that keeps values it has no name for, as files from a newer MNN have them."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not isinstance(value, int):
            return None
        member = int.__new__(cls, value)
        member._name_, member._value_ = cls._name_of(value), value
        return member

    @classmethod
    def _name_of(cls, value: int) -> str:
        return f"Unknown{value}"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (int(self),)


class ByteEnum(OpenEnum):
    """An enum stored in one byte."""


@dataclass_transform(eq_default=False)
class Table:
    """Base of all records. Two are equal when a file would hold the same values for both."""

    unknown_fields: tuple[str, ...] = ()
    """Fields that the file holds in this table or beneath it and the schema lacks, as in "Pool field 13"."""

    def __init_subclass__(cls) -> None:
        for name, annotation in inspect.get_annotations(cls).items():
            if getattr(cls, name) is EMPTY:
                setattr(cls, name, _empty_field(annotation))
        dataclasses.dataclass(cls, eq=False, repr=False)

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(_same(value, getattr(other, name)) for name, value in vars(self).items())

    def __repr__(self) -> str:
        defaults = vars(type(self)())
        changed = (f"{k}={_show(v)}" for k, v in vars(self).items() if not _same(v, defaults.get(k)))
        return f"{type(self).__name__}({', '.join(changed)})"


def _empty_field(annotation: Any) -> Any:
    if get_origin(annotation) is list:
        return dataclasses.field(default_factory=list)
    empty = np.frombuffer(b"", array_dtype(annotation))
    return dataclasses.field(default_factory=lambda: empty)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        a, b = np.ravel(a), np.ravel(b)
        if a.dtype.kind == "f" or b.dtype.kind == "f":
            a, b = a.astype(np.float32, copy=False), b.astype(np.float32, copy=False)
        return np.array_equal(a, b) or np.array_equal(a, b, equal_nan=True)
    if isinstance(a, Sequence) and isinstance(b, Sequence) and not isinstance(a, str):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, float | np.floating) and isinstance(b, float | np.floating):
        return float32(float(a)) == float32(float(b)) or bool(a != a and b != b)
    return bool(a == b)


def _show(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.ndarray) and value.size > 8:
        return f"<{value.size} {value.dtype}>"
    return repr(value)
