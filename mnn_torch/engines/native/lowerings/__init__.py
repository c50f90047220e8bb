"""From torch's ops to steps. What has no lowering, or raises ``Unsupported`` in it, runs in torch."""

from . import (
    attention,
    convolution,
    indexing,
    movement,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    warping,
)
from .registry import lower

__all__ = [
    "attention",
    "convolution",
    "indexing",
    "lower",
    "movement",
    "pointwise",
    "pooling",
    "products",
    "recurrent",
    "reductions",
    "resizing",
    "warping",
]
