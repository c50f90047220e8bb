"""A FlatBuffer to records. Every offset is checked, and the work done is linear in the size of the file."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from . import limits
from .errors import MNNError
from .schema import ExtraInfo, Net, Op, SubGraphProto, Table, UnknownParameter
from .slots import PARAMETERS, Kind, Slot, scalar, slots

T = TypeVar("T", bound=Table)

_uint32 = scalar("I").unpack_from
_int32 = scalar("i").unpack_from
_CONTAINERS = (Net, SubGraphProto, ExtraInfo)
"""Tables that only list or label ops, so that a field which we lack changes no op's meaning."""


class Layout(NamedTuple):
    """What the tables that share a vtable hold."""

    size: int
    scalars: list[tuple[str, Callable[[Any], Any], Callable[..., tuple[Any, ...]], int]]
    """The name of each number, its type, what unpacks it and its offset."""
    others: list[tuple[Slot, int, int]]
    """Each other slot with its offset and that of the slot before it."""
    unknown: list[str]
    """The first field that the schema lacks, if there is one."""


class Reader:
    """One pass over one FlatBuffer, which counts what it builds against the limits."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self.data = memoryview(data).cast("B").toreadonly()
        self.size = len(self.data)
        self.bytes_left = limits.MAX_EXPANSION * self.size + limits.EXPANSION_SLACK
        self.ops = self.tables = self.items = 0
        self.layouts: dict[tuple[type[Table], int], Layout] = {}
        self.unknown: list[str] = []

    def check(self, start: int, size: int) -> None:
        if start < 0 or start + size > self.size:
            raise MNNError(
                f"truncated or corrupt: it needs bytes {start:,} to {start + size:,} but has {self.size:,}"
            )

    def spend(self, size: int) -> None:
        self.bytes_left -= size
        if self.bytes_left < 0:
            raise MNNError(f"shared offsets expand past the limit of {limits.MAX_EXPANSION} times its size")

    def follow(self, at: int) -> int:
        """Where the offset stored at ``at`` points. Offsets only point forward, so there are no cycles."""
        self.check(at, 4)
        (offset,) = _uint32(self.data, at)
        if offset < 4:
            raise MNNError(f"corrupt: the offset at byte {at:,} points at itself")
        return at + offset

    def vector(self, at: int, width: int) -> tuple[int, int]:
        """The start and the length of the vector at ``at``."""
        self.check(at, 4)
        (length,) = _uint32(self.data, at)
        self.check(at + 4, length * width)
        self.spend(4 + length * width)
        return at + 4, length

    def item_vector(self, at: int, width: int) -> tuple[int, int]:
        """The same for a vector whose elements become Python objects."""
        start, length = self.vector(at, width)
        self.items += length
        if self.items > limits.MAX_ITEMS:
            raise MNNError(f"more names, dims and ids than the limit of {limits.MAX_ITEMS:,}")
        return start, length

    def string(self, at: int) -> str:
        start, length = self.vector(at, 1)
        self.check(start, length + 1)
        if self.data[start + length]:
            raise MNNError(f"corrupt: the string at byte {at:,} has no terminator")
        return str(self.data[start : start + length], "utf-8", "surrogateescape")

    def offsets(self, vtable: int, count: int) -> tuple[int, ...]:
        """Where a table keeps each of its first ``count`` slots; 0 for an absent one."""
        self.check(vtable, 4)
        (size,) = scalar("H").unpack_from(self.data, vtable)
        if size < 4 or size % 2:
            raise MNNError(f"corrupt: no table layout at byte {vtable:,}")
        self.check(vtable, size)
        stored = min(count, size // 2 - 2)
        return struct.unpack_from(f"<{stored}H", self.data, vtable + 4) + (0,) * (count - stored)

    def layout(self, table: type[Table], vtable: int) -> Layout:
        fields = slots(table)
        known = fields[-1].number + 1 if fields else 0
        offsets = self.offsets(vtable, known)
        present = [(s, offsets[s.number], offsets[s.number - 1]) for s in fields if offsets[s.number]]
        ends = [at + (scalar(s.code).size if s.kind is Kind.SCALAR else 4) for s, at, _ in present]
        stored = scalar("H").unpack_from(self.data, vtable)[0] // 2 - 2
        self.spend(2 * max(stored - known, 0))
        later = enumerate(self.offsets(vtable, stored)[known:], known)
        unknown = [f"{table.__name__} field {number}" for number, offset in later if offset]
        scalars = [
            (s.name, s.element, scalar(s.code).unpack_from, at)
            for s, at, _ in present
            if s.kind is Kind.SCALAR
        ]
        others = [item for item in present if item[0].kind is not Kind.SCALAR]
        found = Layout(max(ends, default=4), scalars, others, [] if table in _CONTAINERS else unknown[:1])
        return self.layouts.setdefault((table, vtable), found)

    def vtable(self, at: int) -> int:
        self.check(at, 4)
        return int(at - _int32(self.data, at)[0])

    def table(self, table: type[T], at: int, depth: int) -> T:
        self.count(table, depth)
        vtable = self.vtable(at)
        size, scalars, others, unknown = self.layouts.get((table, vtable)) or self.layout(table, vtable)
        self.check(at, size)
        self.spend(size)
        values = {name: kind(unpack(self.data, at + offset)[0]) for name, kind, unpack, offset in scalars}
        start = len(self.unknown)
        self.unknown += unknown
        for slot, offset, previous in others:
            if slot.kind is not Kind.UNION:
                values[slot.name] = self.value(slot, self.follow(at + offset), depth + 1)
            elif previous:
                self.check(at + previous, 1)
                number, target = self.data[at + previous], self.follow(at + offset)
                values[slot.name] = self.parameter(at, number, target, depth + 1)
        record = table(**values)
        if len(self.unknown) > start and table not in _CONTAINERS:
            record.unknown_fields = tuple(dict.fromkeys(self.unknown[start:]))
        return record

    def count(self, table: type[Table], depth: int) -> None:
        self.tables += 1
        self.ops += table is Op
        if depth > limits.MAX_DEPTH:
            raise MNNError(f"tables nest deeper than the limit of {limits.MAX_DEPTH}")
        if self.ops > limits.MAX_OPS:
            raise MNNError(f"more ops than the limit of {limits.MAX_OPS:,}")
        if self.tables > limits.MAX_TABLES:
            raise MNNError(f"more tables than the limit of {limits.MAX_TABLES:,}")

    def parameter(self, op: int, number: int, at: int, depth: int) -> Table | UnknownParameter | None:
        """The parameter table at ``at`` of the op at ``op``."""
        if number in PARAMETERS:
            return self.table(PARAMETERS[number], at, depth)
        return UnknownParameter(number) if number else None

    def value(self, slot: Slot, at: int, depth: int) -> Any:
        """The string, vector or table at ``at``."""
        if slot.kind is Kind.NUMBERS:
            start, length = self.item_vector(at, scalar(slot.code).size)
            return tuple(map(slot.element, struct.unpack_from(f"<{length}{slot.code}", self.data, start)))
        if slot.kind is Kind.STRING:
            return self.string(at)
        if slot.kind is Kind.ARRAY:
            start, length = self.vector(at, slot.element.itemsize)
            return np.frombuffer(self.data, slot.element, length, start)
        if slot.kind is Kind.TABLE:
            return self.table(slot.element, at, depth)
        start, length = self.item_vector(at, 4)
        if slot.element is Op and length > limits.MAX_OPS:
            raise MNNError(f"{length:,} ops, more than the limit of {limits.MAX_OPS:,}")
        targets = map(self.follow, range(start, start + 4 * length, 4))
        if slot.kind is Kind.STRINGS:
            return [self.string(target) for target in targets]
        return [self.table(slot.element, target, depth) for target in targets]
