"""Argument checks shared by the operators. All of them trace under ``torch.compile(fullgraph=True)``."""

from numbers import Integral
from typing import Any

from torch import SymInt

from .tracing import holds


def check_choice(name: str, value: object, choices: Any) -> None:
    """Raise unless ``value`` is one of the members of the ``Literal`` type ``choices``."""
    if value not in choices.__args__:
        wanted = ", ".join([repr(choice) for choice in choices.__args__])
        raise ValueError(f"{name} must be one of {wanted}, got {value!r}")


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    """Raise unless ``value`` is an integer, possibly a symbolic one, of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, (int, Integral, SymInt)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if holds(value < minimum):
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
