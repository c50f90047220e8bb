"""Repeated float32 addition. ``cumsum`` will not do: it sums in float64 on the CPU, elsewhere in a tree."""

import torch
from torch import Tensor

from ...support.devices import is_eager_on_cpu
from ...support.substitutes import tuned
from ...support.tracing import fusing


def walk(start: Tensor, step: Tensor, length: int) -> Tensor:
    """(..., 1) to (..., length): ``start``, ``start + step``, that sum ``+ step``, and so on."""
    return (_walk_op if fusing() else _walk)(start, step, length)


def _walk(start: Tensor, step: Tensor, length: int) -> Tensor:
    if is_eager_on_cpu(start):
        return tuned("image").walk(start, step, length)
    sums = [start]
    for _ in range(length - 1):
        sums.append(sums[-1] + step)
    return torch.cat(sums, -1)


@torch.library.custom_op("mnn_torch::image_walk", mutates_args=())
def _walk_op(start: Tensor, step: Tensor, length: int) -> Tensor:
    """A compiler sees one op. It is spared hundreds of tiny steps, and cannot fuse a rounding away."""
    return _walk(start.detach(), step.detach(), length).contiguous()


_walk_op.register_fake(lambda start, step, length: start.new_empty(*start.shape[:-1], length))
