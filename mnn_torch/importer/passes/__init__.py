"""Rewrites of a finished graph that change its speed and never its meaning or its parameters' names."""

from collections.abc import Callable
from typing import Any

from torch import fx

from .attention import fuse_attention
from .linear import unwrap_linear
from .padding import merge_padding
from .shuffles import fuse_shuffles
from .views import merge_permutes, open_slices

Pass = Callable[[fx.Graph, dict[str, Any]], None]

PASSES: tuple[Pass, ...] = (unwrap_linear, merge_permutes, open_slices, merge_padding)
FUSIONS: tuple[Pass, ...] = (fuse_attention, fuse_shuffles)
"""These hide which axes an op mixes, so they run once batches are planned."""
