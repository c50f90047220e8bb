"""What the two quick paths share: the output's channels, the doubt in an estimate, and working memory."""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

DOUBT = 2.0**-12
"""Twice the worst rounding error of MNN's sum and of two interpolations together, on levels up to 255.

Interpolating stands in for that sum. Both round to the same level unless they come this near a tie, and
those few values are summed again in MNN's way.
"""

_KEPT_BYTES = 2**23
_memory = threading.local()


class Channels(NamedTuple):
    """For each output channel, the source's, and what ``(level - mean) * normal`` takes."""

    picks: tuple[int, ...]
    mean: tuple[float, ...]
    normal: tuple[float, ...]

    @classmethod
    def unscaled(cls, picks: Sequence[int]) -> Self:
        return cls(tuple(picks), (0.0,) * len(picks), (1.0,) * len(picks))


def scratch(name: str, shape: Sequence[int], dtype: DTypeLike = np.float32) -> np.ndarray:
    """This thread's buffer of that name. A fresh one would come from the system, a page fault at a time."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = getattr(_memory, name, None)
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size, np.uint8)
        if size <= _KEPT_BYTES:
            setattr(_memory, name, buffer)
    return np.ndarray(shape, dtype, buffer)
