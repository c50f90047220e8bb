"""Compiled code by the shapes of its inputs, and when a new shape has earned its own."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..support import tracing
from ..support.internals import in_transform
from .engines import NotOptimized

MOST_SHAPES = 32
RECURRENCES = 3
FREE_SHAPES = 4
"""After this many, compiling may take as long as the uncompiled calls have, times ``_SHARE``."""
_SHARE = 0.25
_MOST_COUNTED = 1024

Function = Callable[..., Any]


@dataclass(slots=True)
class _Entry:
    function: Function | None
    """None for shapes that could not be compiled."""
    calls: float
    """Halved now and then, so that shapes which have stopped coming give way."""


class ByShape:
    """Calls ``eager``, or what ``compile_`` made for such inputs: tensors and plain values."""

    def __init__(self, eager: Function, compile_: Callable[[Sequence[Any]], Function]) -> None:
        self._eager, self._compile = eager, compile_
        self._entries: dict[Hashable, _Entry] = {}
        self._counts: dict[Hashable, float] = {}
        self._free, self._credit, self._misses = FREE_SHAPES, 0.0, 0
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> Any:
        entry = self._entries.get(key := _key(inputs))
        if entry and entry.function:
            entry.calls += 1
            return entry.function(*inputs)
        began = time.perf_counter()
        with torch.no_grad():
            result = self._eager(*inputs)
        if entry is None and _is_plain_call(inputs) and self._lock.acquire(blocking=False):
            try:
                self._credit += _SHARE * (time.perf_counter() - began)
                self._count(key, inputs)
            finally:
                self._lock.release()
        return result

    def prepare(self, inputs: Sequence[Any], function: Function | None) -> None:
        """Keep a function for inputs like these, whatever else comes."""
        with self._lock:
            self._entries[_key(inputs)] = _Entry(function, float("inf"))

    def is_prepared(self, inputs: Sequence[Any]) -> bool:
        return bool((entry := self._entries.get(_key(inputs))) and entry.function)

    def _count(self, key: Hashable, inputs: Sequence[Any]) -> None:
        self._misses += 1
        if self._misses % _MOST_COUNTED == 0:
            self._counts = {shape: calls / 2 for shape, calls in self._counts.items() if calls >= 2}
            for entry in self._entries.values():
                entry.calls /= 2
        calls = self._counts[key] = self._counts.get(key, 0) + 1
        if calls < RECURRENCES or (not self._free and self._credit <= 0):
            return
        own = {shape: entry.calls for shape, entry in self._entries.items() if entry.calls < float("inf")}
        if len(own) >= MOST_SHAPES:
            rarest = min(own, key=own.__getitem__)
            if calls <= 2 * own[rarest]:  # Shapes that come equally often would push each other out for ever.
                return
            del self._entries[rarest]
        began, function = time.perf_counter(), None
        with contextlib.suppress(NotOptimized):
            function = self._compile(inputs)
        self._entries[key] = _Entry(function, self._counts.pop(key))
        if self._free:
            self._free -= 1
        else:
            self._credit -= time.perf_counter() - began


def _key(inputs: Sequence[Any]) -> Hashable:
    """Subclasses of tensors, autocast and transforms give keys that are never compiled for."""
    shapes = [(x.shape, x.dtype, x.device) if type(x) is Tensor else _other(x) for x in inputs]
    return _is_altered(), *shapes


def _is_altered() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda") or in_transform()


def _other(x: Any) -> Any:
    if type(x) is torch.nn.Parameter:
        return x.shape, x.dtype, x.device
    return (type(x), x) if isinstance(x, int | float | str) else type(x)


def _is_plain_call(inputs: Sequence[Any]) -> bool:
    plain = all(x is None or isinstance(x, int | float | str) or tracing.is_eager(x) for x in inputs)
    return plain and not _is_altered()
