"""Stock layers by the thousand. A copy is several times quicker to make than a new one."""

import functools
from typing import Any

from torch import nn


def blank(kind: type[nn.Module], *settings: object) -> nn.Module:
    """A stock layer whose weights, on ``meta``, are there to be replaced."""
    pattern, tables = _pattern(kind, *settings)  # type: ignore[arg-type]
    module = kind.__new__(kind)
    vars(module).update(pattern)
    vars(module).update({key: pattern[key].copy() for key in tables})
    return module


@functools.lru_cache(maxsize=256, typed=True)
def _pattern(kind: type[nn.Module], *settings: object) -> tuple[dict[str, Any], list[str]]:
    """A layer's attributes, and which of them no two layers may share."""
    module = kind.__new__(kind)
    vars(module)["reset_parameters"] = lambda: None  # Random numbers would be most of the cost.
    kind.__init__(module, *settings, device="meta")
    del vars(module)["reset_parameters"]
    return vars(module), [key for key, x in vars(module).items() if isinstance(x, dict | set | list)]
