"""Letting convolutions add the zeros that a Padding op put around their input."""

from typing import Any

from torch import fx, nn

from ...graph.nodes import layer_of, replace
from ...ops.padding import pad


def merge_padding(graph: fx.Graph, attributes: dict[str, Any]) -> None:
    """Move equal amounts of zeros on both sides of the height and width into ``nn.Conv2d.padding``."""
    for node in graph.find_nodes(op="call_function", target=pad):
        arguments: Any = node.args
        source, pads, *filling = arguments
        if len(node.users) != 1 or filling != ["constant", 0] or node.all_input_nodes != [source]:
            continue
        (user,) = node.users
        layer, amounts = layer_of(user, attributes), tuple(pads[4::2])
        if (
            type(layer) is nn.Conv2d
            and not any(pads[:4])
            and amounts == tuple(pads[5::2])
            and min(amounts) >= 0
        ):
            layer.padding = tuple(own + amount for own, amount in zip(layer.padding, amounts, strict=True))
            user.meta["probe"] = _after_padding(node.meta["probe"], pads, user.meta["probe"])
            replace(node, source)


def _after_padding(padding: Any, pads: list[int], convolution: Any) -> Any:
    return lambda x: convolution(padding(x, pads))
