"""Clearing a graph of what converters add and no reader needs, without changing what it computes."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...graph.annotations import annotation
from ...graph.nodes import is_size
from ...graph.traits import Trait, has
from ...ops import elementwise
from ...support import sizes

_OPEN_END = 2**30
_ON_NUMBERS = {
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.mod, operator.neg, operator.abs),
    *(sizes.compare, sizes.select, sizes.is_nonzero, sizes.minimum, sizes.maximum, sizes.remainder),
    *(sizes.divide, sizes.floor_divide, sizes.float32, sizes.floor, sizes.ceil, sizes.trunc),
}
# The operands that may be a Python number. Torch divides a number by a tensor in two roundings.
_TAKES_NUMBER: dict[object, tuple[int, ...]] = {
    **dict.fromkeys((torch.add, torch.sub, torch.mul, elementwise.compare), (0, 1)),
    **dict.fromkeys((torch.div, torch.pow, torch.remainder, elementwise.floor_divide), (1,)),
}


def is_number(node: fx.Node) -> bool:
    """Whether the node is a size, or arithmetic on sizes."""
    if node.target == "size" and node.op == "call_method":
        return len(node.args) == 2
    note = annotation(node)
    return node.target in _ON_NUMBERS and note is not None and note.shape is None


def simplified(program: fx.GraphModule) -> fx.Graph:
    """A copy of the program's graph, with its annotations."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(program.graph, {}))
    seen: dict[tuple[Any, ...], fx.Node] = {}
    for node in list(graph.nodes):
        if node.target is operator.getitem and isinstance(node.args[1], tuple):
            node.args = node.args[0], _plain_key(*node.args)
        _inline_scalar(program, node)
        if (same := _equivalent(node)) is not None:
            _substitute(node, same)
        elif node.op == "get_attr" or is_number(node) or is_item(node):
            _substitute(node, seen.setdefault((node.target, repr(node.args)), node))
    for node in reversed(graph.nodes):
        if not node.users and (node.op == "get_attr" or is_number(node) or is_item(node)):
            graph.erase_node(node)
    return graph


def is_item(node: fx.Node) -> bool:
    """Whether the node picks one of the results of a call."""
    return node.target is operator.getitem and type(node.args[1]) is int and node.args[1] >= 0


def _equivalent(node: fx.Node) -> Any:
    """A number or an earlier node that has this one's value, or None."""
    args: Any = node.args
    if node.target is sizes.contiguous:
        return args[0]
    if node.target is sizes.own_copy and (note := annotation(args[0])) and args[0].op != "get_attr":
        return None if has(note.op, Trait.MOVES | Trait.STORED) else args[0]
    if node.target is sizes.select and not isinstance(args[0], fx.Node):
        return sizes.select(*args)
    if node.target is sizes.compare and _is_decided(*args):
        return sizes.compare(1, *args[1:])
    if node.target in _ON_NUMBERS and not node.all_input_nodes:
        return node.target(*args)
    if (
        node.target is operator.getitem
        and isinstance(args[1], tuple)
        and all(x == slice(None) for x in args[1])
    ):
        return args[0]
    return None


def _is_decided(x: Any, bound: Any, relation: str) -> bool:
    """Whether ``x`` is a size, and the comparison only asks if it is negative."""
    is_length = isinstance(x, fx.Node) and x.target == "size"
    return is_length and type(bound) is int and (bound < 0 or (bound == 0 and relation in ("<", ">=")))


def _substitute(node: fx.Node, value: Any) -> None:
    if value is not node:
        for user in list(node.users):
            user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda x: value if x is node else x)
        node.graph.erase_node(node)


def _plain_key(x: Any, key: Any) -> tuple[Any, ...]:
    """The index without the ends and steps that are the defaults."""
    aligned = None not in key and ... not in key

    def plain(axis: int, item: Any) -> Any:
        if not isinstance(item, slice) or not isinstance(item.step, int | None):
            return item
        to_end = item.stop >= _OPEN_END if type(item.stop) is int else aligned and is_size(item.stop, x, axis)
        return slice(item.start or None, None if to_end else item.stop, None if item.step == 1 else item.step)

    return tuple(plain(axis, item) for axis, item in enumerate(key))


def _inline_scalar(program: fx.GraphModule, node: fx.Node) -> None:
    """Write a constant of one element as a number, where that broadcasts and rounds alike."""
    for position in _TAKES_NUMBER.get(node.target, ()):
        constant, other = node.args[position], node.args[1 - position]
        if not isinstance(constant, fx.Node) or not isinstance(other, fx.Node) or constant.op != "get_attr":
            continue
        value, note = operator.attrgetter(str(constant.target))(program), annotation(other)
        if not isinstance(value, Tensor) or isinstance(value, nn.Parameter) or value.numel() != 1:
            continue
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        if note and note.shape is not None and note.dtype == dtype and value.ndim <= len(note.shape):
            node.update_arg(position, value.item())
