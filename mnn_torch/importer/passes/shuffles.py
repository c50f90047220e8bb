"""Finding channel shuffles."""

from typing import Any

import torch
from torch import fx

from ...graph.nodes import is_only_use
from ...ops.shuffle import shuffle_channels


def fuse_shuffles(graph: fx.Graph, attributes: dict[str, Any]) -> None:
    """Make one call of each reshape, swap of axes 1 and 2 and reshape, with any Concat that leads to it."""
    for node in graph.find_nodes(op="call_function", target=torch.reshape):
        swap: Any = node.args[0]
        if is_only_use(swap, torch.permute) and swap.args[1] == (0, 2, 1, 3, 4):
            split = swap.args[0]
            if is_only_use(split, torch.reshape):
                source = split.args[0]
                joins = is_only_use(source, torch.cat) and source.args[1] == 1
                node.target = shuffle_channels
                node.args = source.args[0] if joins else [source], split.args[1], node.args[1]
                for step in (swap, split, source) if joins else (swap, split):
                    graph.erase_node(step)
