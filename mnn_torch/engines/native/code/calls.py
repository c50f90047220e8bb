"""Kernels whose addresses and counts come at run time, and running a table of calls to them.

Such a kernel is compiled once for a width, whatever the number of rows. Its accesses cannot be proved safe
when it is written, so the function that makes its :class:`Call` checks the tensors.
"""

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .compiler import Compiled, has_openmp
from .indices import Index, Symbol
from .memory import Buffer, Kernel
from .target import Target, host
from .vectors import Vector

SLOTS = 12
"""Of a row in a table: the kernel's address, then its arguments."""
LARGEST_COUNT = 2**31 - 1

_ANY_SIZE = 2**100
_COMPILING = threading.Lock()
_KEPT: list[Compiled] = []
_WORKER = f"""
define void @work(ptr %job, i64 %thread, i64 %threads) {{
  %table = load ptr, ptr %job
  %count.at = getelementptr i64, ptr %job, i64 1
  %count = load i64, ptr %count.at
  %arrived = getelementptr i64, ptr %job, i64 16
  br label %call
call:
  %done = phi i64 [0, %0], [%next, %wait]
  %row = getelementptr [{SLOTS} x i64], ptr %table, i64 %done
  %kernel = load ptr, ptr %row
  call void %kernel(i64 %thread, i64 %threads, ptr %row)
  %next = add i64 %done, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %arrive, label %end
arrive:
  %all = mul i64 %next, %threads
  %before = atomicrmw add ptr %arrived, i64 1 acq_rel
  br label %wait
wait:
  %spins = phi i64 [0, %arrive], [%again, %spin], [0, %rest]
  %seen = load atomic i64, ptr %arrived acquire, align 8
  %ready = icmp sge i64 %seen, %all
  br i1 %ready, label %call, label %spin
spin:
  PAUSE
  %again = add i64 %spins, 1
  %patient = icmp slt i64 %again, 2000
  br i1 %patient, label %wait, label %rest
rest:
  YIELD
  br label %wait
end:
  ret void
}}
"""
_ALONE = """
define i32 @run(ptr %job, i64 %threads) {
  call void @work(ptr %job, i64 0, i64 1)
  ret i32 0
}
"""
_TOGETHER = """
declare void @GOMP_parallel(ptr, ptr, i32, i32)
declare i32 @omp_get_thread_num()
declare i32 @omp_get_num_threads()
declare i32 @sched_yield()
define void @member(ptr %job) {
  %thread = call i32 @omp_get_thread_num()
  %threads = call i32 @omp_get_num_threads()
  %thread.wide = zext i32 %thread to i64
  %threads.wide = zext i32 %threads to i64
  call void @work(ptr %job, i64 %thread.wide, i64 %threads.wide)
  ret void
}
define i32 @run(ptr %job, i64 %threads) {
  %threads.narrow = trunc i64 %threads to i32
  call void @GOMP_parallel(ptr @member, ptr %job, i32 %threads.narrow, i32 0)
  ret i32 0
}
"""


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

    def local(self, size: int) -> Buffer:
        """Floats on this thread's stack."""
        buffer = Buffer(size)
        self.pointers[buffer] = self.slot(f"[{size} x float], align 64"), 0
        return buffer

    def aligned(self, buffer: Buffer, index: Index) -> Buffer:
        """The rest of ``buffer`` from the first cache line that starts at or after an element."""
        ahead = self.pure(f"getelementptr i8, ptr {self.address(buffer, index, 1)}, i64 63")
        rest = Buffer(_ANY_SIZE, buffer.dtype)
        self.pointers[rest] = self.call("ptr", "llvm.ptrmask.p0.i64", ("ptr", ahead), ("i64", "-64")), 0
        return rest

    def tiles(self, count: Index, size: int) -> Index:
        """How many runs of ``size`` cover ``count`` items."""
        return self.divmod(count + (size - 1), size)[0]

    def start(self, tile: Index, count: Index, size: int) -> Index:
        """Where one of them starts. The last overlaps the one before it, so that none is partial."""
        return self.minimum(tile * size, count - size)

    def product(self, a: Index, b: Index) -> Index:
        name = self.pure(f"mul nsw i64 {self.value(a)}, {self.value(b)}")
        return Index.of(Symbol(name, a.low * b.low, a.high * b.high))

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


def kernel(emit: Callable[..., None], *settings: Hashable) -> int:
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
    shared = has_openmp()
    worker = _WORKER.replace("YIELD", "call i32 @sched_yield()" if shared else "")
    if host().triple.startswith("x86"):  # A sibling hyperthread gets the core meanwhile.
        worker = "declare void @llvm.x86.sse2.pause()" + worker.replace(
            "PAUSE", "call void @llvm.x86.sse2.pause()"
        )
    with _COMPILING:
        _KEPT.append(code := Compiled([worker.replace("PAUSE", ""), _TOGETHER if shared else _ALONE], host()))
    return code.function("run", 2)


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
        _runner()((ctypes.c_int64 * 32)(table.ctypes.data, len(table)), threads)
