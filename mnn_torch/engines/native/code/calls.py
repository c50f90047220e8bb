"""Kernels whose addresses and counts come at run time, and running a table of calls to them.

Such a kernel is compiled once for a width, whatever the number of rows. Its accesses cannot be proved safe
when it is written, so the function that makes its :class:`Call` checks the tensors.
"""

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import teams
from .compiler import Compiled, has_openmp, usable_threads
from .indices import Index, Integer, Symbol
from .memory import Buffer, Kernel
from .target import Target, host
from .vectors import TYPES, Vector

SLOTS = 32
"""Of a row in a table: the kernel's address, then its arguments."""
LARGEST_COUNT = 2**31 - 1

_ANY_SIZE = 2**200
_FEWEST_SHARED = 2**15  # Values. As in torch, fewer are not worth waking other threads for.
_COMPILING = threading.Lock()
_KEPT: list[Compiled] = []
_WORKER = f"""
define internal void @run.work(ptr %frame, i64 %thread, i64 %threads) nounwind {{
  %table.at = getelementptr i64, ptr %frame, i64 {teams.ADDRESSES}
  %count.at = getelementptr i64, ptr %table.at, i64 1
  %table = load ptr, ptr %table.at
  %count = load i64, ptr %count.at
  br label %call
call:
  %done = phi i64 [0, %0], [%next, %wait]
  %row = getelementptr [{SLOTS} x i64], ptr %table, i64 %done
  %kernel = load ptr, ptr %row
  call void %kernel(i64 %thread, i64 %threads, ptr %row)
  %next = add i64 %done, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %wait, label %end
wait:
  BARRIER
  br label %call
end:
  ret void
}}"""


class Routine(Kernel):
    """A kernel that takes its arguments from a row of a table, in the order in which it asks for them."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, threads=1)
        self._taken = 0

    def buffer(self, dtype: torch.dtype = torch.float32) -> Buffer:
        buffer = Buffer(_ANY_SIZE, dtype)
        self.pointers[buffer] = self._argument("ptr"), 0
        return buffer

    def count(self, least: int = 0) -> Index:
        return Index.of(Symbol(self._argument("i64"), least, LARGEST_COUNT))

    def number(self) -> Vector:
        """A float, in every lane."""
        return Vector(self, self._argument("<1 x float>"), torch.float32, 1).shuffle([0] * self.target.lanes)

    def local(self, size: int, dtype: torch.dtype = torch.float32) -> Buffer:
        """Elements on this thread's stack."""
        buffer = Buffer(size, dtype)
        self.pointers[buffer] = self.slot(f"[{size} x {TYPES[dtype]}], align 64"), 0
        return buffer

    def whole(self, buffer: Buffer, index: Integer) -> Index:
        """A count from a buffer of integers."""
        name = self.load(buffer, index, [0], 1).to(torch.int64).first()
        return Index.of(Symbol(name, 0, LARGEST_COUNT))

    def aligned(self, buffer: Buffer, index: Index) -> Buffer:
        """The rest of ``buffer`` from the first cache line that starts at or after an element."""
        ahead = self.pure(f"getelementptr i8, ptr {self.address(buffer, index, 1)}, i64 63")
        rest = Buffer(_ANY_SIZE, buffer.dtype)
        self.pointers[rest] = self.call("ptr", "llvm.ptrmask.p0.i64", ("ptr", ahead), ("i64", "-64")), 0
        return rest

    def total(self, x: Vector) -> Vector:
        """The sum of the lanes, in every lane."""
        return self.across(x, Vector.__add__)

    def across(self, x: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        for bit in range(x.lanes.bit_length() - 1):
            x = combine(x, x.shuffle([lane ^ 1 << bit for lane in range(x.lanes)]))
        return x

    def text(self) -> list[str]:
        head = "define void @kernel(i64 %thread, i64 %threads, ptr %row) #0"
        return [*self.declarations, f"{head} {{\n{self.body()}\nret void\n}}"]

    def _argument(self, kind: str) -> str:
        self._taken += 1
        assert self._taken < SLOTS
        return self.fresh(f"load {kind}, ptr {self.pure(f'getelementptr i64, ptr %row, i64 {self._taken}')}")


@dataclass
class Known:
    """A routine's arguments as views and numbers, for a step of a plan. Its accesses are then proved."""

    items: Iterator[Any]

    def buffer(self, dtype: torch.dtype = torch.float32) -> Buffer:
        return next(self.items).buffer

    def count(self, least: int = 0) -> Index:
        return Index(next(self.items))


class Call(NamedTuple):
    kernel: int
    arguments: Sequence[Tensor | int | float | None]
    """The call keeps its tensors alive."""

    def row(self) -> list[int]:
        row = [self.kernel, *[0] * (SLOTS - 1)]
        for slot, x in enumerate(self.arguments, 1):
            if isinstance(x, Tensor):
                row[slot] = x.data_ptr()
            else:
                row[slot] = int(np.float32(x).view(np.uint32)) if isinstance(x, float) else x or 0
        return row


@functools.cache
def is_available() -> bool:
    """Whether this processor converts half floats, as all with AVX2 or 64-bit ARM do."""
    target = host()
    if target.triple.startswith("x86"):
        return target.lanes >= 8 and "-f16c" not in target.features
    return target.triple.startswith(("aarch64", "arm64"))


def kernel(emit: Callable[..., None], *settings: Any) -> int:
    """The address of what ``emit(routine, *settings)`` writes."""
    return _compiled(emit, settings, host())


@functools.cache
def _compiled(emit: Callable[..., None], settings: tuple[Hashable, ...], target: Target) -> int:
    emit(routine := Routine(target), *settings)
    with _COMPILING:
        code = Compiled(routine.text(), target)
    _KEPT.append(code)
    return ctypes.cast(code.function("kernel", 3), ctypes.c_void_p).value or 0


@functools.cache
def _runner() -> Any:
    team = has_openmp()
    worker = _WORKER.replace("BARRIER", "call void @barrier(ptr %frame, i64 %threads)" * team)
    with _COMPILING:
        code = Compiled([teams.barrier(host()) * team, worker, teams.entry("run", 2, team)], host())
    _KEPT.append(code)
    return code.function("run", 3)


def empty(*shape: int) -> Tensor:
    """Floats that start a cache line.

    glibc cannot reuse a freed block for torch's aligned request of the same size, so a prompt's activations
    would spread over many times their size.
    """
    count = math.prod(shape)
    block = np.empty(count + 15, np.float32)
    start = -block.__array_interface__["data"][0] // 4 % 16
    return torch.from_numpy(block[start : start + count].reshape(shape))


def table_of(calls: Sequence[Call]) -> np.ndarray:
    return np.array([call.row() for call in calls], np.int64).reshape(-1, SLOTS)


def run(table: np.ndarray, threads: int) -> None:
    """Make the calls in order, each on all threads, in one parallel region."""
    if len(table):
        _runner()(threads, table.ctypes.data, len(table))


def run_one(call: Call, values: int) -> None:
    """Make a call that writes so many values."""
    run(table_of([call]), usable_threads() if values >= _FEWEST_SHARED else 1)
