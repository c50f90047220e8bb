"""The dtype that operators work in."""

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """``x`` in at least float32: half precision is too coarse for coordinates and running sums."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
