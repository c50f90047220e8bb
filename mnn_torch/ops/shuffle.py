"""ShuffleNet's mixing of channels, which files spell as a reshape, a transpose and a reshape."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..support.tracing import fusing, is_eager, known, stored


def shuffle_channels(parts: Sequence[Tensor], split: Sequence[int], merged: Sequence[int]) -> Tensor:
    """Join ``parts`` on axis 1, reshape to five axes, swap axes 1 and 2, and reshape to ``merged``.

    Where that only reorders the channels of an image, a channels-last image stays channels last.

    >>> x = torch.arange(4.0).view(1, 4, 1, 1)
    >>> shuffle_channels([x], [1, 2, 2, 1, 1], [4]).tolist()
    [0.0, 2.0, 1.0, 3.0]
    """
    x = torch.cat(list(parts), 1) if len(parts) > 1 else parts[0]
    groups = x.reshape(split)
    sizes = (groups.shape[0], *groups.shape[3:]), x.shape[:1] + x.shape[2:]
    if x.ndim == 4 and x.is_cpu and all([known(m == n) for m, n in zip(*sizes, strict=True)]):  # noqa: C419
        if fusing():
            whole = all([known(part.shape[1] == groups.shape[2]) for part in parts])  # noqa: C419
            pixels = [part.permute(0, 2, 3, 1) for part in (parts if whole else groups.unbind(1))]
            return stored(torch.stack(pixels, 4).flatten(3)).permute(0, 3, 1, 2).reshape(merged)
        if is_eager(x) and x.numel() and x.is_floating_point():
            return torch.channel_shuffle(x, groups.shape[1]).reshape(merged)
    return groups.transpose(1, 2).reshape(merged)
