"""Axis orders, and MNN's packed NC4HW4 storage."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from ..support.checks import check_choice
from ..support.proxies import fx_leaf

Layout = Literal["NCHW", "NHWC", "NC4HW4"]
PackWidth = Literal[4, 8, 16]


def to_nchw(x: Tensor, layout: Layout) -> Tensor:
    """View ``x`` with its channels on axis 1. Only NHWC of rank 3 or more has an axis to move."""
    check_choice("layout", layout, Layout)
    return x.permute(0, x.ndim - 1, *range(1, x.ndim - 1)) if layout == "NHWC" and x.ndim > 2 else x


def from_nchw(x: Tensor, layout: Layout) -> Tensor:
    """The inverse of :func:`to_nchw`, also a view."""
    check_choice("layout", layout, Layout)
    return x.permute(0, *range(2, x.ndim), 1) if layout == "NHWC" and x.ndim > 2 else x


@fx_leaf
def convert_tensor(x: Tensor, source: Layout, dest: Layout) -> Tensor:
    """View ``x`` in another layout: (N, C, ...) to (N, ..., C) for NHWC, and back.

    NC4HW4 values are held as plain NCHW, so nothing moves between those two; :func:`pack_nc4hw4` gives
    the storage. MNN moves the data wrongly at ranks 5 and 6, and from NHWC at rank 3; here the axis always
    moves. See ``source/geometry/ConvertUtils.cpp``.

    >>> import torch
    >>> convert_tensor(torch.zeros(2, 3, 4, 5), "NC4HW4", "NHWC").shape
    torch.Size([2, 4, 5, 3])
    """
    check_choice("source", source, Layout)
    check_choice("dest", dest, Layout)
    return x if source == dest else from_nchw(to_nchw(x, source), dest)


class ConvertTensor(nn.Module):
    """Module form of :func:`convert_tensor`."""

    def __init__(self, source: Layout, dest: Layout) -> None:
        super().__init__()
        check_choice("source", source, Layout)
        check_choice("dest", dest, Layout)
        self.source, self.dest = source, dest

    def forward(self, x: Tensor) -> Tensor:
        return convert_tensor(x, self.source, self.dest)

    def extra_repr(self) -> str:
        return f"{self.source!r}, {self.dest!r}"


def pack_nc4hw4(x: Tensor, pack: PackWidth = 4, *, batch_first: bool = False) -> Tensor:
    """MNN's storage of (N, C, ...): a contiguous (ceil(C / pack), N, ..., pack) with zeros in spare lanes.

    Host tensors use ``pack=4``; a session's own use 4, 8 (AVX2, ARM float16) or 16 (AVX-512). Older
    releases put the batch outermost, which is ``batch_first=True``.
    See ``source/backend/cpu/CPUTensorConvert.cpp``.

    >>> import torch
    >>> pack_nc4hw4(torch.arange(1, 7).view(1, 3, 2)).tolist()
    [[[[1, 3, 5, 0], [2, 4, 6, 0]]]]
    """
    check_choice("pack", pack, PackWidth)
    if x.ndim < 2:
        raise ValueError(f"pack_nc4hw4 needs (N, C, ...), got shape {tuple(x.shape)}")
    blocks = (x.shape[1] + pack - 1) // pack
    x = F.pad(x, [0, 0] * (x.ndim - 2) + [0, blocks * pack - x.shape[1]])
    x = x.reshape(x.shape[0], blocks, pack, *x.shape[2:])
    return x.permute(*((0, 1) if batch_first else (1, 0)), *range(3, x.ndim), 2).contiguous()


def unpack_nc4hw4(packed: Tensor, channels: int, *, batch_first: bool = False) -> Tensor:
    """The inverse of :func:`pack_nc4hw4`. The last axis gives the pack width; spare lanes are ignored.

    >>> import torch
    >>> unpack_nc4hw4(torch.tensor([[[[1, 3, 5, 9], [2, 4, 6, 9]]]]), 3).tolist()
    [[[1, 2], [3, 4], [5, 6]]]
    """
    if packed.ndim < 3 or packed.shape[-1] not in (4, 8, 16):
        wanted = "(N, blocks, ..., pack)" if batch_first else "(blocks, N, ..., pack)"
        raise ValueError(f"unpack_nc4hw4 needs {wanted} with pack 4, 8 or 16, got {tuple(packed.shape)}")
    x = packed.permute(*((0, 1) if batch_first else (1, 0)), packed.ndim - 1, *range(2, packed.ndim - 1))
    blocks, pack = x.shape[1:3]
    if (channels + pack - 1) // pack != blocks:
        raise ValueError(
            f"{channels} channels need {(channels + pack - 1) // pack} blocks of {pack}, "
            f"got {blocks} in shape {tuple(packed.shape)}"
        )
    return x.flatten(1, 2)[:, :channels].contiguous()
