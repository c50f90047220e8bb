"""Running the engine with every buffer against a forbidden page, so that a stray access crashes."""

import ctypes
import mmap
from unittest import mock

import torch

from mnn_torch.engines import native
from mnn_torch.engines.native import linker
from mnn_torch.engines.native.code.target import host
from mnn_torch.support import tracing
from mnn_torch.support.internals import tree_leaves

_PAGE = mmap.PAGESIZE
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(count, dtype, at_end):
    """A flat tensor that ends at, or starts after, a forbidden page. As floats, its bits are NaN."""
    size = count * dtype.itemsize
    room = -(-size // _PAGE) * _PAGE
    pages = torch.frombuffer(mmap.mmap(-1, room + 2 * _PAGE), dtype=torch.uint8).fill_(255)
    for start in 0, _PAGE + room:
        assert _protect(pages.data_ptr() + start, _PAGE, 0) == 0
    first = _PAGE + (room - size) * at_end
    return pages[first : first + size].view(dtype)


class _Storage(native.Storage):
    def __init__(self, at_end):
        super().__init__()
        self.at_end = at_end

    def keep(self, x):
        return guarded(x.numel(), x.dtype, self.at_end).copy_(x)

    def arena(self, size):
        arena = guarded(size, torch.uint8, True)  # The threads' scratch is at its end.
        return size, arena.data_ptr(), arena


def compile_guarded(function, inputs, target=None, threads=1, at_end=True):
    """A function that runs the native code alone. ``.program`` is that code, and ``.schedule`` its plan."""
    target, plain = target or host(), linker.Linker._addresses

    def like(x):
        return guarded(x.numel(), x.dtype, at_end).as_strided(x.shape, x.stride())

    def addresses(self, code, schedule, arena, given):
        return plain(
            self,
            code,
            schedule,
            arena,
            {b: f"inttoptr (i64 {x.data_ptr()} to ptr)" for b, x in own.items()} | given,
        )

    with torch.no_grad(), tracing.freezing():
        planned, *ends = native.plan(lambda *x: tree_leaves(function(*x)), inputs, target, threads)
    own = {buffer: guarded(buffer.size, buffer.dtype, at_end) for buffer in planned.offsets}
    with mock.patch.object(linker.Linker, "_addresses", addresses):
        program = native.Program(planned, *ends, target, threads, _Storage(at_end))

    def in_torch(step, arena, given):
        flats = own | dict(zip(program._outside, given, strict=True))
        with torch.no_grad():
            return step.run(lambda view: view.tensor(flats.get(view.buffer)))

    def run(*given):
        given = [like(blank).copy_(x) for x, blank in zip(given, program._inputs, strict=True)]
        outputs = mock.patch(
            "mnn_torch.engines.native.runner.torch", mock.Mock(wraps=torch, uint8=torch.uint8)
        )
        with outputs as patched:
            patched.empty_like, patched.get_num_threads = like, lambda: threads
            results = program(*given)
        return results and [x.clone() for x in results]

    program._run_in_torch, run.program, run.schedule = in_torch, program, planned
    return run
