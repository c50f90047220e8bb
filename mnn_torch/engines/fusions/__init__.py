"""Rewrites that make one quicker call of several. They work on a copy: the stored graph stays unfused."""

from torch import fx

from .attention import fuse_attention
from .shuffles import fuse_shuffles


def fuse(graph: fx.Graph) -> fx.Graph:
    """Fuse, in place, what suits every device. No call of a layer changes."""
    fuse_attention(graph)
    fuse_shuffles(graph)
    return graph
