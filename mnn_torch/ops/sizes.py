"""MNN's arithmetic on sizes, for Python numbers and for the symbols of ``torch.compile`` and export."""

from ..support.sizes import (
    ceil,
    divide,
    expect_rank,
    float32,
    floor,
    floor_divide,
    remainder,
    to_numbers,
    to_tensor,
    trunc,
)

__all__ = [
    "ceil",
    "divide",
    "expect_rank",
    "float32",
    "floor",
    "floor_divide",
    "remainder",
    "to_numbers",
    "to_tensor",
    "trunc",
]
