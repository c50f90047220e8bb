"""Cancelling views that undo each other or change nothing."""

import operator
from typing import Any

import torch
from torch import fx

from ...graph.nodes import is_size, replace
from ...ops.layout import convert_tensor


def merge_permutes(graph: fx.Graph, attributes: dict[str, Any]) -> None:
    """Make one ``permute``, or none, of each run of layout conversions and transposes."""
    for node in list(graph.nodes):
        if (order := _order(node)) is None:
            continue
        source = node.all_input_nodes[0]
        if (earlier := _order(source)) is not None:
            source, order = source.all_input_nodes[0], tuple(earlier[axis] for axis in order)
        if order == tuple(range(len(order))):
            replace(node, source)
        else:
            node.target, node.args, node.meta["probe"] = torch.permute, (source, order), torch.permute


def open_slices(graph: fx.Graph, attributes: dict[str, Any]) -> None:
    """Write ``x[:x.size(0)]`` as ``x[:]``, and drop a slice that keeps everything."""
    whole = slice(None, None, 1)
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        source, key = node.args
        if isinstance(key, tuple) and all(isinstance(part, slice) for part in key):
            key = tuple(
                slice(part.start, None, part.step) if is_size(part.stop, source, axis) else part
                for axis, part in enumerate(key)
            )
            if all(part == whole for part in key):
                replace(node, source)
            else:
                node.args = source, key


def _order(node: fx.Node) -> tuple[int, ...] | None:
    """Which of its input's axes each axis of the node's result is, if it only reorders them."""
    if node.target is convert_tensor:
        rank = node.meta["example"].ndim
        sizes = convert_tensor(torch.empty(tuple(range(rank)), device="meta"), *node.args[1:]).shape
        return tuple(sizes)
    if node.target is torch.permute and len(node.all_input_nodes) == 1:
        axes: Any = node.args[1]
        return tuple(axis % len(axes) for axis in axes)
    return None
