"""The table of lowerings."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..code.memory import Unsupported
from ..plan.builder import Plan
from ..plan.views import View

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

LOWERINGS: dict[str, Callable[..., Any]] = {}

_signature = functools.cache(inspect.signature)


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    """Register a lowering for ATen ops, as "name" or "name.overload", or for others as "library::name".

    It takes the plan, the tensor that torch gave first, and the op's arguments with views for tensors. It
    returns a view, or several for the op's first results. It serves the op's in-place form too.
    """

    def register(function: Lowering) -> Lowering:
        assert not LOWERINGS.keys() & names
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


def lower(plan: Plan, op: Any, results: list[Tensor], args: Sequence[Any], kwargs: Any) -> list[View | None]:
    """A view for each of an op's results, or None where there is none."""
    name, _, overload = op.name().removeprefix("aten::").partition(".")
    name = name if name.endswith("__") else name.removesuffix("_")
    function = LOWERINGS.get(f"{name}.{overload or 'default'}") or LOWERINGS.get(name)
    found: Any = ()
    empty = any(isinstance(x, View) and not x.size for x in args) or not (results and results[0].numel())
    if function and not empty and _takes(function, args, kwargs):
        try:
            found = function(plan, results[0], *args, **kwargs)
        except Unsupported:
            found = ()
    found = [found] if isinstance(found, View) else list(found)
    return found + [None] * (len(results) - len(found))


def require(condition: object) -> None:
    """Leave the op to torch unless this holds."""
    if not condition:
        raise Unsupported("this form of the op has no kernel")


def require_float32(*views: View | None) -> None:
    require(all(view is None or view.dtype == torch.float32 for view in views))


def per_axis(values: int | Sequence[int], count: int) -> list[int]:
    """A setting that torch takes once for all axes, or for each."""
    values = [values] if isinstance(values, int) else list(values)
    return values * (count // len(values))


def _takes(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        _signature(function).bind(None, None, *args, **kwargs)
    except TypeError:
        return False
    return "out" not in kwargs
