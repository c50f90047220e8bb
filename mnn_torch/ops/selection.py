"""Operators that pick, number and reorder elements."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .reduction import positive_axis


def where(x: Tensor) -> Tensor:
    """The int32 coordinates of the elements above zero, a row each. Negative ones do not count."""
    return (x > 0).nonzero().to(torch.int32)


def unique(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The distinct values, where each first occurs, which of them each element is, and their counts.

    They ascend, except that MNN orders floats by their bits: negative ones come first, but descending.
    See ``source/backend/cpu/CPUUnique.cpp``.

    >>> unique(torch.tensor([3.0, -2.0, -1.0, 3.0]))[0].tolist()
    [-1.0, -2.0, 3.0]
    """
    x = x.reshape(-1)
    values, inverse, counts = torch.unique(x.detach(), return_inverse=True, return_counts=True)
    if x.is_floating_point():
        order, negative = torch.arange(values.shape[0], device=x.device), values < 0
        order = torch.where(negative, negative.sum() - 1 - order, order)
        inverse, counts = order[inverse], counts[order]
    positions = torch.arange(x.shape[0], dtype=torch.int32, device=x.device)
    first = positions.new_full(values.shape, x.shape[0]).scatter_reduce(0, inverse, positions, "amin")
    return x.index_select(0, first), first, inverse.to(torch.int32), counts.to(torch.int32)


def set_difference(x: Tensor, unwanted: Tensor) -> Tensor:
    """The elements of ``x`` that are not in ``unwanted``, in their order and with their repeats."""
    x = x.reshape(-1)
    return x[~torch.isin(x, unwanted)]


def one_hot(indices: Tensor, depth: int, on: Tensor, off: Tensor, axis: int = -1) -> Tensor:
    """A new axis of ``depth`` that holds ``on`` at each index. An index outside it gives only ``off``."""
    axis = positive_axis(axis, indices.ndim + 1)
    classes = torch.arange(depth, dtype=torch.int32, device=indices.device)
    hot = indices.unsqueeze(axis) == classes.reshape(depth, *[1] * (indices.ndim - axis))
    return torch.where(hot, on.reshape(()), off.reshape(()))


def unravel_index(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """The coordinates of flat positions in ``shape``, a row per axis. The first does not wrap around."""
    rest, rows = indices.reshape(-1) if indices.ndim else indices, []
    for size in shape[:0:-1]:
        quotient = rest.div(size, rounding_mode="trunc")
        rows.append(rest - quotient * size)
        rest = quotient
    return torch.stack([rest, *rows[::-1]])


def reverse_sequence(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    """Reverse the first ``lengths[i]`` steps of item ``i``, and leave the rest.

    >>> reverse_sequence(torch.tensor([[1, 2, 3]]), torch.tensor([2]), 0, 1).tolist()
    [[2, 1, 3]]
    """
    x = x.movedim((batch_axis, time_axis), (0, 1))
    steps, ends = torch.arange(x.shape[1], device=x.device), lengths.reshape(x.shape[0], 1)
    source = torch.where(steps < ends, ends - 1 - steps, steps)
    source = source.reshape(*source.shape, *[1] * (x.ndim - 2)).expand(x.shape)
    return x.gather(1, source).movedim((0, 1), (batch_axis, time_axis))
