"""Rewrites of a finished graph into a plainer one, with the same meaning and parameter names."""

from collections.abc import Callable
from typing import Any

from torch import fx

from .linear import unwrap_linear
from .padding import merge_padding
from .views import merge_permutes, open_slices

Pass = Callable[[fx.Graph, dict[str, Any]], None]

PASSES: tuple[Pass, ...] = (unwrap_linear, merge_permutes, open_slices, merge_padding)
