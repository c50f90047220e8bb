"""Argument checks shared by the operators. All of them trace under ``torch.compile(fullgraph=True)``."""

from typing import Any


def check_choice(name: str, value: object, choices: Any) -> None:
    """Raise unless ``value`` is one of the members of the ``Literal`` type ``choices``."""
    if value not in choices.__args__:
        wanted = ", ".join([repr(choice) for choice in choices.__args__])
        raise ValueError(f"{name} must be one of {wanted}, got {value!r}")
