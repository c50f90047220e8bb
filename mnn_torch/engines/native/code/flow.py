"""The text of one function: its values, integer arithmetic, loops and branches."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from .indices import Index, Integer, Symbol
from .target import Target

MOST_THREADS = 1024
_DIVMOD = ("udiv", "urem")
_ITEMS_A_THREAD = 16  # With fewer items than this, one more or less would show in a thread's time.


class Code:
    """A function body, which thread ``%thread`` of ``%threads`` runs. Equal values are computed once.

    ``threads`` is the number to plan for. The code is right for any.
    """

    def __init__(self, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        self.thread = Index.of(Symbol("%thread", 0, MOST_THREADS - 1))
        self.declarations: set[str] = set()
        self.loaded: dict[Hashable, Any] = {}
        """What was read from memory since the last jump."""
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._known: dict[str, str] = {}
        self._numbers = itertools.count()

    def body(self) -> str:
        return "\n".join(self._entry + self._lines)

    def line(self, text: str) -> None:
        self._lines.append(text)

    def fresh(self, text: str) -> str:
        """The name of an instruction's result."""
        self._lines.append(f"{(name := f'%v{next(self._numbers)}')} = {text}")
        return name

    def pure(self, text: str) -> str:
        """The same for an instruction whose result depends on its operands alone."""
        if (name := self._known.get(text)) is None:
            name = self._known[text] = self.fresh(text)
        return name

    def call(self, result: str, function: str, *arguments: tuple[str, str], pure: bool = True) -> str:
        """Call an intrinsic or an outside function with (type, value) pairs."""
        self.declarations.add(f"declare {result} @{function}({', '.join(kind for kind, _ in arguments)})")
        text = f"call {result} @{function}({', '.join(map(' '.join, arguments))})"
        if result == "void":
            self.line(text)
            return ""
        return self.pure(text) if pure else self.fresh(text)

    def slot(self, kind: str, first: str | None = None) -> str:
        """The address of a local variable, which starts the function as ``first``."""
        self._entry.append(f"{(name := f'%s{next(self._numbers)}')} = alloca {kind}")
        if first is not None:
            self._entry.append(f"store {kind} {first}, ptr {name}")
        return name

    def value(self, index: Integer) -> str:
        """An integer as an i64 operand."""
        index, total = Index.of(index), None
        for symbol, factor in index.terms:
            term = symbol.name if factor == 1 else self.pure(f"mul nsw i64 {symbol.name}, {factor}")
            total = term if total is None else self.pure(f"add nsw i64 {total}, {term}")
        if total is None:
            return str(index.constant)
        return self.pure(f"add nsw i64 {total}, {index.constant}") if index.constant else total

    def minimum(self, first: Integer, second: Integer) -> Index:
        a, b = Index.of(first), Index.of(second)
        if a.high <= b.low or b.high <= a.low:
            return a if a.high <= b.low else b
        name = self.call("i64", "llvm.smin.i64", ("i64", self.value(a)), ("i64", self.value(b)))
        return Index.of(Symbol(name, min(a.low, b.low), min(a.high, b.high)))

    def clamp(self, name: str, low: int, high: int) -> Index:
        """Any i64 value, such as one from memory, forced into a range."""
        name = self.call("i64", "llvm.smax.i64", ("i64", name), ("i64", str(low)))
        return self.minimum(Index.of(Symbol(name, low, 2**63 - 1)), high)

    def divmod(self, dividend: Integer, divisor: int) -> tuple[Index, Index]:
        index = Index.of(dividend)
        assert index.low >= 0 and divisor > 0
        if divisor == 1 or index.low // divisor == index.high // divisor:
            quotient = index if divisor == 1 else Index(index.low // divisor)
            return quotient, index - quotient * divisor
        whole = self.pure(f"udiv i64 {self.value(index)}, {divisor}")
        quotient = Index.of(Symbol(whole, index.low // divisor, index.high // divisor))
        return quotient, Index.of(Symbol(self.value(index - quotient * divisor), 0, divisor - 1))

    def tiles(self, count: Index, size: int) -> Index:
        """How many runs of ``size`` cover ``count`` items."""
        return self.divmod(count + (size - 1), size)[0]

    def start(self, tile: Index, count: Index, size: int) -> Index:
        """Where one of them starts. The last overlaps the one before it, so that none is partial."""
        return self.minimum(tile * size, count - size)

    def product(self, a: Index, b: Index) -> Index:
        if not a.terms or not b.terms:
            return b * a.constant if not a.terms else a * b.constant
        assert a.low >= 0 and b.low >= 0
        name = self.pure(f"mul nsw i64 {self.value(a)}, {self.value(b)}")
        return Index.of(Symbol(name, a.low * b.low, a.high * b.high))

    def split(self, flat: Index, size: Index) -> tuple[Index, Index]:
        """``divmod`` by a count that may be known only at run time."""
        assert flat.low >= 0 and size.low > 0
        quotient, rest = (self.pure(f"{op} i64 {self.value(flat)}, {self.value(size)}") for op in _DIVMOD)
        return Index.of(Symbol(quotient, 0, flat.high // size.low)), Index.of(Symbol(rest, 0, size.high - 1))

    def unravel(self, flat: Integer, sizes: Sequence[int]) -> list[Index]:
        """The coordinates of an element in row-major order."""
        rest, coordinates = Index.of(flat), []
        for size in sizes[:0:-1]:
            rest, coordinate = self.divmod(rest, size)
            coordinates.append(coordinate)
        return [rest, *coordinates[::-1]] if sizes else []

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        """A block that runs if the i1 value holds."""
        inside, after = self.label(), self.label()
        self.line(f"br i1 {condition}, label %{inside}, label %{after}\n{inside}:")
        with self._scope():
            yield
        self.line(f"br label %{after}\n{after}:")

    @contextlib.contextmanager
    def below(self, index: Index, end: int) -> Iterator[Index]:
        """A block that runs if ``index < end``. It gets the index with that knowledge."""
        if index.high < end:
            yield index
            return
        name = self.value(index)
        with self.when(self.pure(f"icmp slt i64 {name}, {end}")):
            yield Index.of(Symbol(name, min(index.low, end - 1), end - 1))

    @contextlib.contextmanager
    def loop(self, end: Integer, start: Integer = 0) -> Iterator[Index]:
        """A block that runs for each integer from ``start`` up to ``end``."""
        first, last = Index.of(start), Index.of(end)
        if not first.terms and last == first + 1:
            yield first
            return
        begin, stop, counter = self.value(first), self.value(last), self.slot("i64")
        always = first.high < last.low
        with contextlib.nullcontext() if always else self.when(self.pure(f"icmp slt i64 {begin}, {stop}")):
            again, after = self.label(), self.label()
            self.line(f"store i64 {begin}, ptr {counter}\nbr label %{again}\n{again}:")
            name = self.fresh(f"load i64, ptr {counter}")
            with self._scope():
                yield Index.of(Symbol(name, first.low, max(last.high - 1, first.low)))
            following = self.fresh(f"add nsw i64 {name}, 1")
            self.line(f"store i64 {following}, ptr {counter}")
            more = self.fresh(f"icmp slt i64 {following}, {stop}")
            self.line(f"br i1 {more}, label %{again}, label %{after}\n{after}:")

    def part(self, count: int, part: Index, parts: int) -> tuple[Index, Index]:
        """Where one of ``parts`` nearly equal runs of ``count`` items starts and ends."""
        return self.divmod(part * count, parts)[0], self.divmod((part + 1) * count, parts)[0]

    def share(self, count: Integer) -> contextlib.AbstractContextManager[Index]:
        """A loop over this thread's run of ``count`` items. A kernel writes only inside such a loop."""
        total, ends = self.value(count), []
        for thread in self.thread, self.thread + 1:
            before = self.pure(f"mul i64 {self.value(thread)}, {total}")
            name = self.pure(f"udiv i64 {before}, %threads")
            ends.append(Index.of(Symbol(name, 0, MOST_THREADS * Index.of(count).high)))
        return self.loop(self.minimum(ends[1], count), ends[0])

    @contextlib.contextmanager
    def grid(self, counts: Sequence[int]) -> Iterator[list[Index]]:
        """Nested loops, of which the threads share as few outer ones as will balance them."""
        for shared in range(min(1, len(counts)), len(counts) + 1):
            items = math.prod(counts[:shared])
            if items % self.threads == 0 or items >= _ITEMS_A_THREAD * self.threads:
                break
        with contextlib.ExitStack() as stack:
            outer = self.unravel(stack.enter_context(self.share(items)), counts[:shared])
            yield outer + [stack.enter_context(self.loop(count)) for count in counts[shared:]]

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """Values that are computed in a block do not exist after it."""
        count = len(self._known)
        self.loaded.clear()
        yield
        self.loaded.clear()
        while len(self._known) > count:
            self._known.popitem()
