"""Growing and cropping tensors at their edges."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support.checks import check_choice
from ..support.sizes import maximum
from ..support.tracing import holds, known
from .elementwise import in_range

PadMode = Literal["constant", "reflect", "symmetric", "edge"]


def pad(x: Tensor, pads: Sequence[int], mode: PadMode = "constant", value: float | Tensor = 0) -> Tensor:
    """Pad by a flat list of (before, after) pairs, one per axis from the first. A negative amount crops.

    "reflect" mirrors about the edge element and "symmetric" repeats it; both go on mirroring past the
    far edge, where MNN's result is undefined. See ``source/geometry/GeometryCrop.cpp``.

    >>> pad(torch.arange(3), [2, 1], "symmetric").tolist()
    [1, 0, 0, 1, 2, 2]
    """
    check_choice("mode", mode, PadMode)
    if len(pads) != 2 * x.ndim:
        raise ValueError(f"a tensor of rank {x.ndim} needs {2 * x.ndim} pad amounts, got {len(pads)}")
    pairs = [(pads[2 * axis], pads[2 * axis + 1]) for axis in range(x.ndim)]
    padded = [axis for axis, pair in enumerate(pairs) if not (known(pair[0] == 0) and known(pair[1] == 0))]
    if not padded:
        return x
    last_first = [amount for pair in reversed(pairs[padded[0] :]) for amount in pair]
    if mode == "constant":
        if not isinstance(value, Tensor):
            return F.pad(x, last_first, value=in_range(value, x.dtype))
        inside = F.pad(torch.ones_like(x, dtype=torch.bool), last_first)
        return torch.where(inside, F.pad(x, last_first), value.flatten()[0].to(x.dtype))
    if x.ndim == 4 and padded[0] >= 2 and x.is_floating_point() and _torch_pads(x.shape[2:], pairs[2:], mode):
        return F.pad(x, [*pairs[3], *pairs[2]], "replicate" if mode == "edge" else "reflect")
    for axis in padded:
        x = x.index_select(axis, _sources(x.shape[axis], *pairs[axis], mode, x.device))
    return x


def crop(x: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """The block of ``sizes`` at ``starts`` in the last axes of ``x``.

    >>> crop(torch.arange(6).view(2, 3), [1], [2]).tolist()
    [[1, 2], [4, 5]]
    """
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True), x.ndim - len(sizes)):
        x = x.narrow(axis, start, size)
    return x


def _torch_pads(sizes: Sequence[int], pairs: Sequence[tuple[int, int]], mode: PadMode) -> bool:
    return mode != "symmetric" and all(
        known(amount >= 0) and (mode == "edge" or holds(amount < size))
        for size, pair in zip(sizes, pairs, strict=True)
        for amount in pair
    )


def _sources(size: int, before: int, after: int, mode: PadMode, device: torch.device) -> Tensor:
    """The input position that each output position copies."""
    positions = torch.arange(-before, size + after, device=device)
    if mode == "edge":
        return positions.clamp(0, size - 1)
    repeats_edge = 1 if mode == "symmetric" else 0
    period = maximum(2 * (size - 1 + repeats_edge), 1)
    positions = positions % positions.new_full((), period)
    return torch.minimum(positions, period - repeats_edge - positions)
