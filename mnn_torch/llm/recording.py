"""A step of one token for each sequence, recorded so that later steps can replay it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..engines.native.code import calls
from ..engines.native.code.calls import Call
from ..engines.native.kernels import decoder
from ..support.internals import tree_leaves, tree_map
from .cache import Step
from .mixing import CachedAttention


class Recording:
    """Calls and torch ops over buffers that stay where they are."""

    def __init__(self, step: Step, inputs: Sequence[Tensor], threads: int) -> None:
        self.step, self.inputs, self.threads = step, inputs, threads
        self.calls: list[Call] = []
        self.cached: list[tuple[int, int, int, Tensor]] = []
        """For each attention and sequence: its first call, the sequence, the slot, and a key."""
        self.interludes: list[tuple[int, Callable[[], None]]] = []
        """The torch ops, each with the number of calls before it."""
        self.results: Any = None
        self.is_valid = True

    def add_calls(self, target: Any, made: list[Call]) -> None:
        if isinstance(target, CachedAttention):
            for sequence, append in enumerate(made[::2]):
                key: Any = append.arguments[3]
                self.cached.append((len(self.calls) + 2 * sequence, sequence, target.slot, key))
            made = [call._replace(arguments=[0, 0, 0, *call.arguments[3:]]) for call in made]
        self.calls += made

    def add_op(self, target: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Note a torch op unless its result follows by itself: a view, a size or a stored tensor."""
        sources = {
            x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)
        }
        tensors = [y for y in tree_leaves(result) if isinstance(y, Tensor)]
        if isinstance(target, nn.Module):
            result = tree_map(lambda y: y.clone() if isinstance(y, Tensor) else y, result)
        elif not tensors:
            self.is_valid &= not sources or target is Tensor.size
            return result
        elif isinstance(target, partial) or all(y.untyped_storage().data_ptr() in sources for y in tensors):
            return result
        self.interludes.append((len(self.calls), partial(_repeat, target, args, kwargs, result)))
        return result

    def finish(self, results: Any) -> None:
        self.results, self.table = results, calls.table_of(self.calls)
        self.rows = np.array([row for row, *_ in self.cached], int)
        self.forget()

    def forget(self) -> None:
        """Let go of the conversation."""
        self.step.memories, self.step.states, self.step.shared = [], [], {}

    def replay(self, step: Step, inputs: Sequence[Tensor]) -> Any:
        vars(self.step).update(vars(step))
        for own, x in zip(self.inputs, inputs, strict=True):
            own.copy_(x)
        if self.cached:
            pasts = []
            for _, sequence, slot, key in self.cached:
                memory = step.memories[sequence]
                keys, values = memory.reserve(slot, key, key)
                pasts.append((keys.data_ptr(), values.data_ptr(), len(memory.columns)))
            self.table[self.rows, decoder.CACHE_SLOTS] = self.table[self.rows + 1, decoder.CACHE_SLOTS] = (
                pasts
            )
        done = 0
        for count, interlude in self.interludes:
            if count > done:
                calls.run(self.table[done:count], self.threads)
                done = count
            interlude()
        calls.run(self.table[done:], self.threads)
        self.forget()
        return [y.clone() for y in self.results]


def _repeat(target: Any, args: Any, kwargs: Any, out: Any) -> None:
    result = target(*args, **kwargs)
    for old, new in [(out, result)] if isinstance(out, Tensor) else zip(out, result, strict=True):
        old.copy_(new)
