"""Rewrites of a finished graph that change its speed and never its numbers or its parameters' names."""

from collections.abc import Callable
from typing import Any

from torch import fx

from .linear import unwrap_linear

PASSES: tuple[Callable[[fx.Graph, dict[str, Any]], None], ...] = (unwrap_linear,)
