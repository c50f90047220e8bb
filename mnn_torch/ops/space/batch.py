"""SpaceToBatchND and BatchToSpaceND: trade resolution for batch entries, as dilated convolutions do."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...support.checks import check_choice, check_count
from ...support.devices import is_eager_on_cpu
from ...support.proxies import fx_leaf
from ...support.substitutes import substituted
from ...support.tracing import channels_innermost, holds, known
from ..layout import Layout, from_nchw, to_nchw

Direction = Literal["space_to_batch", "batch_to_space"]
Blocks = Sequence[int] | Tensor
Margins = Sequence[Sequence[int]] | Sequence[int] | Tensor | None
Pairs = tuple[tuple[int, int], ...]


@fx_leaf
def space_to_batch_nd(
    x: Tensor, block_shape: Blocks, padding: Margins = None, *, layout: Layout = "NCHW"
) -> Tensor:
    """Pad with zeros, then make each position in a block a batch entry of its own.

    (N, C, H, W) becomes (bh*bw*N, C, H'/bh, W'/bw), H' and W' being the padded sizes. ``block_shape`` has M
    entries, for the M axes from 2 on (from 1 for NHWC); ``padding`` is M pairs (before, after).
    These are TensorFlow's semantics, which MNN gets right only in part.
    See ``source/geometry/GeometrySpaceToBatchND.cpp``.

    >>> space_to_batch_nd(torch.tensor([[[1, 2, 3]]]), [2], [[1, 0]]).tolist()
    [[[0, 2]], [[1, 3]]]
    """
    return _to_batch(x, *_arguments(block_shape, padding, "padding"), layout)


def _to_batch(x: Tensor, blocks: Sequence[int], pads: Pairs, layout: Layout) -> Tensor:
    if (whole := substituted(space_to_batch_nd, x, blocks, pads, layout)) is not None:
        return whole
    if _stored_as_nhwc(x, blocks, layout):
        return to_nchw(_to_batch(from_nchw(x, "NHWC"), blocks, pads, "NHWC"), "NHWC")
    first, count = _first_axis(x, blocks, layout), len(blocks)
    if not all(known(before == 0) and known(after == 0) for before, after in pads):
        x = F.pad(x, [0, 0] * (x.ndim - first - count) + [pad for pair in pads[::-1] for pad in pair])
    padded = list(x.shape[first : first + count])
    if any(holds(size % block != 0) for size, block in zip(padded, blocks, strict=True)):
        raise ValueError(f"block_shape={list(blocks)} needs padded sizes that it divides, got {padded}")
    sizes = [size // block for size, block in zip(padded, blocks, strict=True)]
    coarse, rest = _merged(x.shape[:first], sizes, x.shape[first + count :])
    tiles = x.reshape([size for pair in zip(coarse, blocks, strict=True) for size in pair] + rest)
    tiles = tiles.permute(*range(1, 2 * count, 2), *range(0, 2 * count, 2), *range(2 * count, tiles.ndim))
    shape = [x.shape[0] * math.prod(blocks), *x.shape[1:first], *sizes, *x.shape[first + count :]]
    return tiles.contiguous().view(shape)


@fx_leaf
def batch_to_space_nd(
    x: Tensor, block_shape: Blocks, crops: Margins = None, *, layout: Layout = "NCHW"
) -> Tensor:
    """The inverse of :func:`space_to_batch_nd`: interleave batch entries, then cut ``crops`` off each end.

    >>> batch_to_space_nd(torch.tensor([[[0, 2]], [[1, 3]]]), [2], [[1, 0]]).tolist()
    [[[1, 2, 3]]]
    """
    return _to_space(x, *_arguments(block_shape, crops, "crops"), layout)


def _to_space(x: Tensor, blocks: Sequence[int], cuts: Pairs, layout: Layout) -> Tensor:
    if (whole := substituted(batch_to_space_nd, x, blocks, cuts, layout)) is not None:
        return whole
    if _stored_as_nhwc(x, blocks, layout):
        return to_nchw(_to_space(from_nchw(x, "NHWC"), blocks, cuts, "NHWC"), "NHWC")
    first, count, entries = _first_axis(x, blocks, layout), len(blocks), math.prod(blocks)
    if holds(x.shape[0] % entries != 0):
        raise ValueError(f"block_shape={list(blocks)} needs a batch that {entries} divides, got {x.shape[0]}")
    leading, sizes = [x.shape[0] // entries, *x.shape[1:first]], x.shape[first : first + count]
    coarse, rest = _merged(leading, sizes, x.shape[first + count :])
    tiles = x.reshape(*blocks, *coarse, *rest)
    tiles = tiles.permute(
        *[axis for i in range(count) for axis in (count + i, i)], *range(2 * count, tiles.ndim)
    )
    if is_eager_on_cpu(x) and not tiles.requires_grad and blocks[-1] == 2:
        tiles = _interleaved(tiles, 2 * count - 1)
    full = [size * block for size, block in zip(sizes, blocks, strict=True)]
    y = tiles.contiguous().view(*leading, *full, *x.shape[first + count :])
    for axis, (before, after) in enumerate(cuts, first):
        if holds(before + after > y.shape[axis]):
            raise ValueError(f"crops={[list(pair) for pair in cuts]} must fit in the sizes {full}")
        if not known(before + after == 0):
            y = y.narrow(axis, before, y.shape[axis] - before - after)
    return y.contiguous()


def _interleaved(pairs: Tensor, axis: int) -> Tensor:
    """``pairs``, whose ``axis`` has length 2, stored by two copies with long inner loops."""
    y = pairs.new_empty(pairs.shape)
    for i, half in enumerate(pairs.unbind(axis)):
        y.select(axis, i).copy_(half)
    return y


def _arguments(block_shape: Any, margins: Any, name: str) -> tuple[tuple[int, ...], Pairs]:
    """The blocks and one (before, after) pair for each, from sequences, arrays or tensors."""
    blocks, margins = [v.tolist() if hasattr(v, "tolist") else v for v in (block_shape, margins)]
    if not isinstance(blocks, (list, tuple)) or not blocks:
        raise ValueError(f"block_shape must list one block size per blocked axis, got {blocks!r}")
    pairs = [(0, 0)] * len(blocks) if margins is None else margins
    if isinstance(pairs, (list, tuple)) and not any(isinstance(pair, (list, tuple)) for pair in pairs):
        pairs = [pairs[i : i + 2] for i in range(0, len(pairs), 2)]
    if (
        not isinstance(pairs, (list, tuple))
        or len(pairs) != len(blocks)
        or not all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in pairs)
    ):
        raise ValueError(f"{name} must be {len(blocks)} pairs (before, after), got {margins!r}")
    for block, (before, after) in zip(blocks, pairs, strict=True):
        if not torch.jit.is_tracing():  # Its sizes are tensors.
            check_count("block_shape", block)
            check_count(name, before, 0)
            check_count(name, after, 0)
    return tuple(blocks), tuple([(before, after) for before, after in pairs])


def _stored_as_nhwc(x: Tensor, blocks: Sequence[int], layout: Layout) -> bool:
    check_choice("layout", layout, Layout)
    return layout != "NHWC" and x.ndim >= 2 + len(blocks) and channels_innermost(x)


def _first_axis(x: Tensor, blocks: Sequence[int], layout: Layout) -> int:
    first = 1 if layout == "NHWC" else 2
    if x.ndim < first + len(blocks):
        raise ValueError(
            f"block_shape={list(blocks)} needs at least {first + len(blocks)} axes in {layout}, "
            f"got shape {tuple(x.shape)}"
        )
    return first


def _merged(
    leading: Sequence[int], sizes: Sequence[int], trailing: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Join the axes that move together. Images then need rank 5 at most, which is Core ML's limit."""
    return [math.prod(leading) * sizes[0], *sizes[1:]], [math.prod(trailing)] if len(trailing) else []


@fx_leaf
def _call(
    x: Tensor,
    block_shape: Blocks | None,
    padding: Margins,
    stored: tuple[tuple[int, ...], Pairs],
    direction: Direction,
    layout: Layout,
) -> Tensor:
    """A module's call. The ``stored`` blocks and margins are parsed already."""
    to_batch = direction == "space_to_batch"
    if block_shape is None and padding is None:
        return (_to_batch if to_batch else _to_space)(x, *stored, layout)
    function = space_to_batch_nd if to_batch else batch_to_space_nd
    blocks = stored[0] if block_shape is None else block_shape
    return function(x, blocks, stored[1] if padding is None else padding, layout=layout)


class SpaceBatch(nn.Module):
    """Module form of both directions. As in MNN's files, ``padding`` holds the crops of "batch_to_space".

    ``block_shape`` and ``padding`` given to the call replace the stored ones, like the op's run-time inputs.
    """

    def __init__(
        self,
        block_shape: Blocks,
        padding: Margins = None,
        *,
        direction: Direction = "space_to_batch",
        layout: Layout = "NCHW",
    ) -> None:
        super().__init__()
        check_choice("direction", direction, Direction)
        check_choice("layout", layout, Layout)
        name = "padding" if direction == "space_to_batch" else "crops"
        self.block_shape, self.padding = _arguments(block_shape, padding, name)
        self.direction, self.layout = direction, layout

    def forward(self, x: Tensor, block_shape: Blocks | None = None, padding: Margins = None) -> Tensor:
        stored = self.block_shape, self.padding
        return _call(x, block_shape, padding, stored, self.direction, self.layout)

    def inverse(self) -> "SpaceBatch":
        """The other direction, with the same blocks and margins."""
        other = BatchToSpaceND if self.direction == "space_to_batch" else SpaceToBatchND
        return other(self.block_shape, self.padding, layout=self.layout)

    def extra_repr(self) -> str:
        direction = f", direction={self.direction!r}" if type(self) is SpaceBatch else ""
        return f"{self.block_shape}, {self.padding}{direction}, layout={self.layout!r}"


class SpaceToBatchND(SpaceBatch):
    """Module form of :func:`space_to_batch_nd`."""

    def __init__(self, block_shape: Blocks, padding: Margins = None, *, layout: Layout = "NCHW") -> None:
        super().__init__(block_shape, padding, direction="space_to_batch", layout=layout)


class BatchToSpaceND(SpaceBatch):
    """Module form of :func:`batch_to_space_nd`."""

    def __init__(self, block_shape: Blocks, crops: Margins = None, *, layout: Layout = "NCHW") -> None:
        super().__init__(block_shape, crops, direction="batch_to_space", layout=layout)
