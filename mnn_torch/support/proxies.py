"""Letting ``torch.fx.symbolic_trace`` record an operator as one call, since it cannot follow its checks."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import fx

F = TypeVar("F", bound=Callable[..., Any])


def fx_leaf(function: F) -> F:
    """``function``, which becomes a single node when its first argument is a proxy, or a list of them."""

    @functools.wraps(function)
    def leaf(x: Any, *args: Any, **kwargs: Any) -> Any:
        first = x[0] if isinstance(x, list | tuple) and x else x
        if isinstance(first, fx.Proxy):
            return first.tracer.create_proxy("call_function", leaf, (x, *args), kwargs)
        return function(x, *args, **kwargs)

    return cast(F, leaf)
