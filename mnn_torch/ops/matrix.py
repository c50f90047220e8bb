"""Matrix products."""

import torch
from torch import Tensor


def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, *, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    """``a @ b + bias`` with NumPy's broadcasting. A vector is never transposed.

    See ``source/geometry/GeometryBatchMatMul.cpp``.

    >>> matmul(torch.ones(3, 2), torch.ones(3), transpose_a=True).tolist()
    [3.0, 3.0]
    """
    a = a.transpose(-1, -2) if transpose_a and a.ndim > 1 else a
    b = b.transpose(-1, -2) if transpose_b and b.ndim > 1 else b
    product = torch.matmul(a, b)
    return product if bias is None else product + bias
