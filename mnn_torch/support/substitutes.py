"""Letting later layers take over one of our operators: a tracer that wants it whole, or a tuned kernel."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch

Substitutes = Mapping[Callable[..., Any], Callable[..., Any]]

_active: ContextVar[Substitutes | None] = ContextVar("substitutes", default=None)


def substituted(function: Callable[..., Any], *args: Any) -> Any:
    """The result of what stands in for ``function``, or None if the function should go on itself."""
    if torch.compiler.is_dynamo_compiling() or not (active := _active.get()) or function not in active:
        return None
    return active[function](*args)


@contextlib.contextmanager
def substituting(substitutes: Substitutes | None) -> Iterator[None]:
    """In the block, operators call their substitutes, which may decline by returning None."""
    token = _active.set(substitutes)
    try:
        yield
    finally:
        _active.reset(token)


@functools.cache
def tuned(family: str) -> Any:
    """A family's module in ``engines/operators/``, for plain calls on the CPU. Its functions may decline too.

    It is found by name and on first use, so the operators import no engine.
    """
    return importlib.import_module(f"..engines.operators.{family}", __package__)
