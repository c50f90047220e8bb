"""Questions and edits that several passes share."""

from typing import Any

from torch import fx


def is_size(size: Any, tensor: Any, axis: int) -> bool:
    """Whether ``size`` is the node ``tensor.size(axis)``."""
    return isinstance(size, fx.Node) and size.target == "size" and size.args == (tensor, axis)


def is_only_use(node: Any, target: Any) -> bool:
    """Whether ``node`` is a call of ``target`` with one reader."""
    return isinstance(node, fx.Node) and node.target is target and len(node.users) == 1


def replace(node: fx.Node, other: Any) -> None:
    """Remove ``node``, and give its users ``other``."""
    node.replace_all_uses_with(other)
    node.graph.erase_node(node)


def layer_of(node: fx.Node, attributes: dict[str, Any]) -> Any:
    """The module that the node calls, or None."""
    return attributes[str(node.target)] if node.op == "call_module" else None
