"""Repeated float32 addition. ``cumsum`` will not do: it sums in float64 on the CPU, elsewhere in a tree."""

import numpy as np
import torch
from torch import Tensor

from ...support.devices import is_eager_on_cpu
from ...support.tracing import fusing

_FEW = 128  # Up to this many walks are quicker one after another than a step at a time.
_LINE = 16  # Floats in a cache line.


def walk(start: Tensor, step: Tensor, length: int) -> Tensor:
    """(..., 1) to (..., length): ``start``, ``start + step``, that sum ``+ step``, and so on."""
    return (_walk_op if fusing() else _walk)(start, step, length)


def _walk(start: Tensor, step: Tensor, length: int) -> Tensor:
    if is_eager_on_cpu(start):
        points = _in_numpy(start.numpy().ravel(), step.numpy().ravel(), length)
        return torch.from_numpy(points).view(*start.shape[:-1], length)
    sums = [start]
    for _ in range(length - 1):
        sums.append(sums[-1] + step)
    return torch.cat(sums, -1)


@np.errstate(all="ignore")
def _in_numpy(start: np.ndarray, step: np.ndarray, length: int) -> np.ndarray:
    """The same, in calls that cost a fraction of torch's."""
    if len(start) <= _FEW:
        steps = np.repeat(step[:, None], length, 1)
        steps[:, 0] = start
        return np.add.accumulate(steps, 1, out=steps)
    # Rows an odd number of cache lines apart do not evict each other when they are read across.
    points = np.empty((length, (len(start) // _LINE + 1 | 1) * _LINE), start.dtype)[:, : len(start)]
    points[0] = last = start
    for row in points[1:]:
        last = np.add(last, step, row)
    return points.T


@torch.library.custom_op("mnn_torch::image_walk", mutates_args=())
def _walk_op(start: Tensor, step: Tensor, length: int) -> Tensor:
    """A compiler sees one op. It is spared hundreds of tiny steps, and cannot fuse a rounding away."""
    return _walk(start.detach(), step.detach(), length).contiguous()


_walk_op.register_fake(lambda start, step, length: start.new_empty(*start.shape[:-1], length))
