"""Letting a tracer take over one of our operators, which it would otherwise see only as many small ops."""

import contextlib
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
