"""A kernel's reads and writes. Each is proved to lie inside its buffer as it is written down."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .flow import Code
from .indices import Index, Integer, Symbol
from .target import Target
from .vectors import TYPES, Vector, kind_of, suffix_of

Offsets = Sequence[int]
"""For each lane that is in use, how many elements past an index it lies."""


class Unsupported(Exception):
    """The engine cannot do this, and the message says why."""


class OutOfBounds(Unsupported):
    """An access could not be proved safe."""


@dataclass(eq=False)
class Buffer:
    """A run of ``size`` elements."""

    size: int
    dtype: torch.dtype = torch.float32
    data: Tensor | None = None
    """For a constant, its elements."""
    private: bool = False
    """Each thread has one of its own, for the time of one kernel."""
    bounds: Any = None
    """What the plan knows of its values."""

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def check(self, first: Index, span: int = 1) -> None:
        """Prove that ``span`` elements from ``first`` on lie inside."""
        if first.low < 0 or first.high + span > self.size:
            raise OutOfBounds(
                f"a kernel would reach {first.low} to {first.high + span} of {self.size} elements"
            )


class Kernel(Code):
    """A function of pointers to buffers. It returns whether it met a case that it leaves to torch."""

    def __init__(self, target: Target, threads: int) -> None:
        super().__init__(target, threads)
        self.pointers: dict[Buffer, tuple[str, int]] = {}
        """Each argument's name and the element that it points to, so that equal work has equal text."""
        self._doubts: dict[int, str] = {}

    def load(self, buffer: Buffer, index: Integer, offsets: Offsets | None = None, lanes: int = 0) -> Vector:
        """The elements at ``index + offsets``, by default neighbours. Other lanes are harmless."""
        lanes = lanes or self.target.lanes
        offsets = tuple(range(lanes) if offsets is None else offsets)
        first = Index.of(index) + min(offsets)
        offsets = tuple([offset - min(offsets) for offset in offsets]) if min(offsets) else offsets
        if (key := (buffer, first, offsets, lanes)) not in self.loaded:
            self.loaded[key] = self._load(buffer, first, offsets, lanes).to(buffer.dtype)
        return self.loaded[key]

    def repeat(
        self, buffer: Buffer, index: Integer, count: int, dtype: torch.dtype = torch.float32
    ) -> Vector:
        """``count`` neighbouring elements, as 32-bit words of ``dtype``, over and over in every lane."""
        words = count * buffer.dtype.itemsize // 4
        name = self.fresh(f"load {kind_of(dtype, words)}, ptr {self.address(buffer, index, count)}, align 1")
        return Vector(self, name, dtype, words).shuffle([lane % words for lane in range(self.target.lanes)])

    def store(self, x: Vector, buffer: Buffer, index: Integer, offsets: Offsets | None = None) -> None:
        assert x.dtype == buffer.dtype and buffer.data is None
        x, offsets = x.to(_stored(buffer)), range(x.lanes) if offsets is None else offsets
        for start, picks in _windows(offsets, x.lanes, gaps=self.target.masks):
            address = self.address(buffer, index + start, len(picks))
            if self.target.masks and (None in picks or 1 < len(picks) < x.lanes):
                mask = self._mask([pick is not None for pick in picks], x.lanes)
                spread = x.shuffle([*(pick or 0 for pick in picks), *range(len(picks), x.lanes)])
                name = f"llvm.masked.store.{suffix_of(x.dtype, x.lanes)}.p0"
                self.call("void", name, spread.typed, ("ptr", address), ("i32", "1"), mask.typed)
            else:
                self.line(f"store {' '.join(x.shuffle(picks).typed)}, ptr {address}, align 1")
        self.loaded = {key: item for key, item in self.loaded.items() if key[0] is not buffer}  # type: ignore[index]

    def gather(
        self, buffer: Buffer, index: Index, offsets: Offsets, picks: Sequence[tuple[Vector, int, int]]
    ) -> Vector:
        """Like ``load``, with each lane moved along axes, given as (coordinate, size, stride).

        A coordinate outside its size is a doubt. One of a single lane holds for all lanes.
        """
        lanes = max(x.lanes for x, _, _ in picks) if len(offsets) == 1 else self.target.lanes
        steps, reach = Vector.of(self, [*offsets, *[0] * (lanes - len(offsets))], torch.int32), [0, 0]
        for x, size, stride in picks:
            x = x if x.dtype == torch.int64 else x.to(torch.int32)
            self.doubt(x.operate("icmp uge", size, torch.bool), len(offsets))
            x = x.to(torch.int32).intrinsic("umin", size - 1)
            if x.lanes == 1:
                index += self.clamp(x.to(torch.int64).first(), 0, size - 1) * stride
            else:
                steps, reach[stride > 0] = steps + x * stride, reach[stride > 0] + (size - 1) * stride
        if all(x.lanes == 1 for x, _, _ in picks):
            return self.load(buffer, index, offsets, lanes)
        low, high = min(0, *offsets) + reach[0], max(0, *offsets) + reach[1]
        base = self.address(buffer, index + low, high - low + 1)
        return self._gathered(buffer, base, steps - low, _stored(buffer)).to(buffer.dtype)

    def take(self, buffer: Buffer, index: Index, steps: Vector, last: Index, dtype: torch.dtype) -> Vector:
        """For each lane, what lies so many elements past ``index`` but at most ``last``, as ``dtype``."""
        buffer.check(index + last, dtype.itemsize // buffer.dtype.itemsize)
        steps = steps.intrinsic("umin", self.spread(last))
        return self._gathered(buffer, self.address(buffer, index, 1), steps, dtype)

    def spread(self, count: Index) -> Vector:
        """A count as int32, in every lane."""
        one = Vector(self, self.pure(f"bitcast i64 {self.value(count)} to <1 x i64>"), torch.int64, 1)
        return one.to(torch.int32).shuffle([0] * self.target.lanes)

    def _gathered(self, buffer: Buffer, base: str, steps: Vector, dtype: torch.dtype) -> Vector:
        lanes, element = steps.lanes, _stored(buffer)
        pointers = self.pure(f"getelementptr {TYPES[element]}, ptr {base}, {' '.join(steps.typed)}")
        name = f"llvm.masked.gather.{suffix_of(dtype, lanes)}.v{lanes}p0"
        rest = Vector.full(self, True, torch.bool).typed, Vector.full(self, 0, dtype).typed
        arguments = (f"<{lanes} x ptr>", pointers), ("i32", str(element.itemsize)), *rest
        found = self.call(kind_of(dtype, lanes), name, *arguments, pure=False)
        return Vector(self, found, dtype, lanes)

    def prefetch(self, buffer: Buffer, index: Integer) -> None:
        """Ask for a cache line ahead of its use. Any address is safe."""
        address = self._offset(buffer, Index.of(index))
        self.call("void", "llvm.prefetch.p0", ("ptr", address), ("i32", "0"), ("i32", "2"), ("i32", "1"))

    def doubt(self, condition: Vector, lanes: int) -> None:
        """If the condition holds in one of the first lanes, torch repeats the whole call."""
        if lanes < condition.lanes:
            condition &= self._mask([True] * lanes, condition.lanes)
        if condition.lanes not in self._doubts:
            self._doubts[condition.lanes] = self.slot(condition.kind, "zeroinitializer")
        slot = self._doubts[condition.lanes]
        before = Vector(self, self.fresh(f"load {condition.kind}, ptr {slot}"), torch.bool, condition.lanes)
        self.line(f"store {' '.join((before | condition).typed)}, ptr {slot}")

    def address(self, buffer: Buffer, index: Integer, span: int) -> str:
        """A pointer to an element, once it and the rest of ``span`` are proved to be in the buffer."""
        buffer.check(Index.of(index), span)
        return self._offset(buffer, Index.of(index))

    def settle(self, buffer: Buffer, index: Index) -> Index:
        """The same index, with its address worked out here and not again in the loops that follow."""
        varying = index - index.constant
        index = Index.of(Symbol(self.value(varying), varying.low, varying.high)) + index.constant
        self._offset(buffer, index)
        return index

    def finish(self) -> str:
        """The function's text after its name."""
        doubt = "false"
        for lanes, slot in self._doubts.items():
            mask = kind_of(torch.bool, lanes)
            operand = mask, self.fresh(f"load {mask}, ptr {slot}")
            doubt = self.pure(
                f"or i1 {doubt}, {self.call('i1', f'llvm.vector.reduce.or.v{lanes}i1', operand)}"
            )
        pointers = "".join(f", ptr noalias {name}" for name, _ in self.pointers.values())
        return f"(i64 %thread, i64 %threads{pointers}) #0 {{\n{self.body()}\nret i1 {doubt}\n}}"

    def _offset(self, buffer: Buffer, index: Index) -> str:
        pointer, start = self.pointers.setdefault(buffer, (f"%p{len(self.pointers)}", index.constant))
        # A step for each term, so that addresses share what the outer loops have worked out.
        for amount in *(self.value(Index(0, (term,))) for term in index.terms), str(index.constant - start):
            if amount != "0":
                pointer = self.pure(f"getelementptr {TYPES[_stored(buffer)]}, ptr {pointer}, i64 {amount}")
        return pointer

    def _load(self, buffer: Buffer, first: Index, offsets: Offsets, lanes: int) -> Vector:
        """Read runs of neighbours, and shuffle what is wanted of each into place."""
        if not any(offsets):
            return self._run(buffer, first, 1, 1).shuffle([0] * lanes)
        result = Vector.full(self, 0, _stored(buffer), lanes)
        for start, picks in _windows(offsets, lanes, gaps=True):
            run = self._run(buffer, first + start, len(picks), lanes)
            if tuple(offsets) == tuple(range(len(picks))):
                return run
            inside = {i: x - start for i, x in enumerate(offsets) if 0 <= x - start < len(picks)}
            result = run.shuffle([inside.get(i, lanes + i) for i in range(lanes)], result)
        return result

    def _run(self, buffer: Buffer, first: Index, count: int, lanes: int) -> Vector:
        address, dtype = self.address(buffer, first, count), _stored(buffer)
        if self.target.masks and 1 < count < lanes:
            rest = self._mask([True] * count, lanes).typed, Vector.full(self, 0, dtype, lanes).typed
            name = f"llvm.masked.load.{suffix_of(dtype, lanes)}.p0"
            found = self.call(kind_of(dtype, lanes), name, ("ptr", address), ("i32", "1"), *rest, pure=False)
            return Vector(self, found, dtype, lanes)
        found = self.fresh(f"load {kind_of(dtype, count)}, ptr {address}, align 1")
        return Vector(self, found, dtype, count).resized(lanes)

    def _mask(self, first: Sequence[bool], lanes: int) -> Vector:
        return Vector.of(self, [*first, *[False] * (lanes - len(first))], torch.bool)


def _stored(buffer: Buffer) -> torch.dtype:
    return torch.uint8 if buffer.dtype == torch.bool else buffer.dtype


def _windows(offsets: Offsets, lanes: int, gaps: bool) -> list[tuple[int, list[Any]]]:
    """Runs of at most ``lanes`` elements that cover the offsets: their start, and each element's lane.

    >>> _windows([0, 2, 7, 6], 4, gaps=True)
    [(0, [0, None, 1]), (6, [3, 2])]
    """
    windows: list[tuple[int, list[Any]]] = []
    for offset, lane in sorted({offset: lane for lane, offset in enumerate(offsets)}.items()):
        start, picks = windows[-1] if windows else (offset, [])
        if windows and offset - start < lanes and (gaps or offset - start == len(picks)):
            picks += [None] * (offset - start - len(picks)) + [lane]
        else:
            windows.append((offset, [lane]))
    return windows
