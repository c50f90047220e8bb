"""ShuffleNet's mixing of channels, which files spell as a reshape, a transpose and a reshape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...graph.nodes import is_only_use
from ...support.tracing import is_eager


def shuffle_channels(parts: Sequence[Tensor], split: Sequence[int], merged: Sequence[int]) -> Tensor:
    """Join ``parts`` on axis 1, reshape to five axes, swap axes 1 and 2, and reshape to ``merged``.

    Where that only reorders the channels of an image, a channels-last image stays channels last.

    >>> x = torch.arange(4.0).view(1, 4, 1, 1)
    >>> shuffle_channels([x], [1, 2, 2, 1, 1], [4]).tolist()
    [0.0, 2.0, 1.0, 3.0]
    """
    x = torch.cat(list(parts), 1) if len(parts) > 1 else parts[0]
    groups = x.reshape(split)
    is_image = is_eager(x) and x.ndim == 4 and x.is_cpu and x.numel() and x.is_floating_point()
    if is_image and (groups.shape[0], *groups.shape[3:]) == x.shape[:1] + x.shape[2:]:
        return torch.channel_shuffle(x, groups.shape[1]).reshape(merged)
    return groups.transpose(1, 2).reshape(merged)


def fuse_shuffles(graph: fx.Graph) -> None:
    """Make one call of each reshape, swap of axes 1 and 2 and reshape, with any Concat that leads to it."""
    for node in graph.find_nodes(op="call_function", target=torch.reshape):
        swap: Any = node.args[0]
        if is_only_use(swap, torch.permute) and swap.args[1] == (0, 2, 1, 3, 4):
            split = swap.args[0]
            if is_only_use(split, torch.reshape):
                source = split.args[0]
                joins = is_only_use(source, torch.cat) and source.args[1:] == (1,)
                node.target = shuffle_channels
                node.args = source.args[0] if joins else [source], split.args[1], node.args[1]
                for step in (swap, split, source) if joins else (swap, split):
                    graph.erase_node(step)
