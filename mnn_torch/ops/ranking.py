"""Finding the largest and smallest elements."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support.sizes import minimum
from ..support.tracing import exporting_onnx, holds


def arg_extreme(x: Tensor, axis: int, largest: bool = True) -> Tensor:
    """The int32 position of the first largest or smallest element along ``axis``."""
    return (x.argmax(axis) if largest else x.argmin(axis)).to(torch.int32)


def caffe_arg_max(
    x: Tensor,
    k: int,
    axis: int | None,
    *,
    largest: bool = True,
    values: bool = False,
    threshold: bool = False,
) -> Tensor:
    """The positions of the ``k`` best along ``axis`` as floats, followed on that axis by their ``values``.

    Axis 0 stands for the last axis longer than 1, and ``None`` for each flattened item, which gives
    (N, 1 or 2, k, 1). Places that no element fills are 0; under ``threshold``, elements below one over
    the axis's length do not count. See ``source/backend/cpu/CPUArgMax.cpp``.

    >>> caffe_arg_max(torch.tensor([[1.0, 5.0, 3.0]]), 2, 1, values=True).tolist()
    [[1.0, 2.0, 5.0, 3.0]]
    """
    if axis is None:
        flat = caffe_arg_max(x.flatten(1), k, 1, largest=largest, values=values, threshold=threshold)
        return flat.reshape(x.shape[0], 2 if values else 1, k, *[1] * (x.ndim - 3))
    if axis == 0:
        axis = x.ndim - 1
        while axis > 1 and holds(x.shape[axis] == 1):
            axis -= 1
    x = x.movedim(axis, -1)
    found = minimum(k, x.shape[-1])
    best, positions = x.topk(found, -1, largest)
    parts = [positions.to(x.dtype), best] if values else [positions.to(x.dtype)]
    if threshold:
        parts = [torch.where(best * x.shape[-1] >= 1, part, 0) for part in parts]
    return torch.cat([F.pad(part, (0, k - found)) for part in parts], -1).movedim(-1, axis)


def top_k(x: Tensor, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The ``k`` best along ``axis`` in order, and their int32 positions. Of equal elements the first wins.

    >>> top_k(torch.tensor([1, 7, 7, 9, 7]), 3)[1].tolist()
    [3, 1, 2]
    """
    x = x.movedim(axis, -1)
    best, positions = x.topk(k, -1, largest)
    if not holds(k == 0) and not exporting_onnx():  # ONNX's TopK breaks ties this way itself.
        # Choose again by position among the equals of the last one: far cheaper than sorting everything.
        size, worst = x.shape[-1], best[..., -1:]
        merit = (x > worst if largest else x < worst).int() * 2 + (x == worst).int()
        positions = (merit * size - torch.arange(size, dtype=torch.int32, device=x.device)).topk(k).indices
        best, order = x.gather(-1, positions).sort(dim=-1, descending=largest, stable=True)
        positions = positions.gather(-1, order)
    return best.movedim(-1, axis), positions.to(torch.int32).movedim(-1, axis)
