"""Calling a compiled schedule."""

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..allocator import keep_freed_memory
from .code.compiler import Compiled
from .code.flow import MOST_THREADS
from .code.memory import Unsupported
from .code.target import Target
from .kernels.foreign import Foreign
from .linker import Linker
from .plan.schedule import Schedule
from .plan.views import View

_MOST_TENSORS = 1000  # ctypes passes no more arguments.


class Storage:
    """What the programs of one model share: equal constants, and an arena for each call in progress."""

    def __init__(self) -> None:
        self.idle: list[tuple[int, int, Tensor]] = []
        """The size, address and tensor of each arena that is not in use."""
        self._constants: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()

    def keep(self, x: Tensor) -> Tensor:
        digest = hashlib.sha256(x.view(torch.uint8).numpy().data).digest()
        return self._constants.setdefault((x.dtype, digest), x)

    def arena(self, size: int) -> tuple[int, int, Tensor]:
        with torch.inference_mode(False):
            arena = torch.empty(size, dtype=torch.uint8, device="cpu")
        return size, arena.data_ptr(), arena


class Program:
    """A schedule as a function of CPU tensors of the inputs' shapes and dtypes, which the caller has checked.

    It returns new tensors, or None if it has met a case that it leaves to torch, such as a bad index.
    """

    def __init__(
        self,
        schedule: Schedule,
        inputs: Sequence[View],
        outputs: Sequence[View],
        target: Target,
        threads: int,
        storage: Storage,
    ) -> None:
        if len(inputs) + len(outputs) > _MOST_TENSORS:
            raise Unsupported(f"it has more than {_MOST_TENSORS} inputs and outputs")
        self._outside = [view.buffer for view in (*inputs, *outputs)]
        linker = Linker(schedule, self._outside, target, threads, storage.keep)
        self._code, self._constants = Compiled(linker.texts(), target), list(linker.constants.values())
        self._stages = [
            self._code.function(stage, 2 + len(self._outside)) if isinstance(stage, str) else stage
            for stage in linker.stages
        ]
        self.foreign = [stage.name for stage in linker.stages if isinstance(stage, Foreign)]
        """The ops that torch runs."""
        self._offsets = schedule.offsets if self.foreign else {}
        self._size, self._scratch, self._storage = schedule.size, linker.scratch, storage
        self._inputs, self._outputs = list(map(_blank, inputs)), list(map(_blank, outputs))
        self._strides = [x.stride() for x in self._inputs]
        self._team = threads > 1
        keep_freed_memory()

    def __call__(self, *inputs: Tensor) -> list[Tensor] | None:
        if [x.stride() for x in inputs] != self._strides:
            inputs = tuple(map(_stored_like, inputs, self._inputs))
        outputs = [torch.empty_like(x) for x in self._outputs]
        threads = min(torch.get_num_threads(), MOST_THREADS) if self._team else 1
        idle, size = self._storage.idle, self._size + threads * self._scratch
        try:
            arena = idle.pop()
        except IndexError:
            arena = self._storage.arena(size)
        if arena[0] < size:
            arena = self._storage.arena(size)
        addresses = [x.data_ptr() for x in (*inputs, *outputs)]
        try:
            for stage in self._stages:
                if not isinstance(stage, Foreign):
                    if stage(threads, arena[1], *addresses):
                        return None
                elif not self._run_in_torch(stage, arena[2], (*inputs, *outputs)):
                    return None
        finally:
            idle.append(arena)
        return outputs

    def _run_in_torch(self, step: Foreign, arena: Tensor, given: Sequence[Tensor]) -> bool:
        def tensor(view: View) -> Tensor:
            if (start := self._offsets.get(view.buffer)) is not None:
                return view.tensor(arena[start : start + view.buffer.nbytes].view(view.dtype))
            return view.tensor(None if view.is_constant else given[self._outside.index(view.buffer)])

        with torch.no_grad():
            return step.run(tensor)


def _blank(view: View) -> Tensor:
    """A pattern for ``empty_like``, which is quicker than passing sizes. Its pages are never touched."""
    return torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device="cpu")


def _stored_like(x: Tensor, blank: Tensor) -> Tensor:
    same = all(a == b or size == 1 for a, b, size in zip(x.stride(), blank.stride(), x.shape, strict=True))
    return x if same else torch.empty_like(blank).copy_(x.detach())
