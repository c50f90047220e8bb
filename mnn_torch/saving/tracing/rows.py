"""Computing only the row that is read, as when a classifier takes one token of a transformer's last layer."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from .registry import aten

_COPIES = (aten.clone.default, aten.alias.default, aten._to_copy.default)


def drop_unread_rows(graph: fx.Graph) -> None:
    """Move each selection of a row before the linear layers that only it reads, and the ops around them."""
    for node in graph.find_nodes(op="call_function", target=aten.select.int):
        source, dim, index = node.args
        rank = _result(source).ndim
        axis = dim % rank - rank
        if axis == -1 or not isinstance(index, int) or not _has_rows(source, axis):
            continue
        region = _read_only_by(node, axis)
        if any(member.target is aten.linear.default for member in region):
            _narrow(graph, region, axis, index)
            node.update_arg(2, 0)


def _read_only_by(selection: fx.Node, axis: int) -> list[fx.Node]:
    """In their order, the nodes that work row by row and whose results go nowhere else."""
    found = {selection: None}
    node = selection
    while (node := node.prev).op == "call_function" or node.op == "get_attr":
        is_weight = any(x.target is aten.linear.default and node in x.args[1:] for x in node.users)
        if node.users and node.users.keys() <= found.keys() and not is_weight and _works_by_row(node, axis):
            found[node] = None
    return list(found)[:0:-1]


def _works_by_row(node: fx.Node, axis: int) -> bool:
    target: Any = node.target
    args: Any = node.args
    if not _has_rows(node, axis) or any(isinstance(x, fx.Node) for x in node.kwargs.values()):
        return False
    if target is operator.getitem:
        norm = args[0]
        return (
            norm.target is aten.native_layer_norm.default
            and len(norm.users) == 1
            and _works_by_row(norm, axis)
        )
    if target is aten.native_layer_norm.default:
        return len(args[1]) < -axis
    if target is aten.linear.default:
        return _result(args[1]).ndim == 2 and all(x is None or _result(x).ndim == 1 for x in args[2:])
    if target is aten.slice.Tensor:
        return len(args) > 1 and (args[1] - axis) % _result(node).ndim != 0
    if target is aten.mean.dim:
        return list(args[1:]) == [[-1], True]
    is_pointwise = target in _COPIES or torch.Tag.pointwise in getattr(target, "tags", ())
    return is_pointwise and isinstance(node.meta["val"], Tensor)


def _narrow(graph: fx.Graph, region: list[fx.Node], axis: int, index: int) -> None:
    rows = {node: node for node in region}
    for node in region:
        # The weights of a linear layer have no rows of the input.
        for position, x in enumerate(node.args[:1] if node.target is aten.linear.default else node.args):
            if isinstance(x, fx.Node) and x not in rows and _has_rows(x, axis):
                rows[x] = _row(graph, x, node, axis, index)
            if isinstance(x, fx.Node) and x in rows:
                node.update_arg(position, rows[x])
        whole = node.meta["val"]
        is_one = isinstance(whole, Tensor)
        node.meta["val"] = _one_row(whole, axis) if is_one else [_one_row(x, axis) for x in whole]


def _row(graph: fx.Graph, x: fx.Node, reader: fx.Node, axis: int, index: int) -> fx.Node:
    with graph.inserting_before(reader):
        selected = graph.call_function(aten.select.int, (x, axis, index))
        row = graph.call_function(aten.unsqueeze.default, (selected, axis))
    row.meta = reader.meta | {"val": (like := _one_row(_result(x), axis))}
    selected.meta = reader.meta | {"val": like.squeeze(axis)}
    return row


def _one_row(x: Tensor, axis: int) -> Tensor:
    shape = list(x.shape)
    shape[axis] = 1
    return x.new_empty(shape)


def _has_rows(node: fx.Node, axis: int) -> bool:
    """Whether the result has the axis, and does not merely broadcast along it."""
    x = _result(node)
    return isinstance(x, Tensor) and x.ndim >= -axis and not (isinstance(n := x.shape[axis], int) and n == 1)


def _result(node: fx.Node) -> Any:
    traced = node.meta.get("val")
    return traced[0] if isinstance(traced, list | tuple) and traced else traced
