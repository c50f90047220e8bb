"""Letting the reshapes after a classifier read its width, so that a head of another width fits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from .. import ops
from ..ops import movement
from ..ops.convolution import as_pixels
from ..ops.quantized import rounding

_FUNCTIONS = (
    *(torch.permute, as_pixels, movement.squeeze, torch.relu, torch.sigmoid, torch.softmax),
    *(rounding.fake_quantize, rounding.quantize, rounding.dequantize),
)
_LAYERS = (ops.Scale, nn.PReLU, rounding.Int8ToFloat)


def follow_widths(graph: fx.Graph, attributes: dict[str, Any]) -> None:
    """Where a reshape ends in the width of a layer with one pixel, take that size from its input."""
    for head in graph.find_nodes(op="call_module"):
        layer = attributes[str(head.target)]
        if isinstance(layer, nn.Conv2d | nn.Linear) and _axis(head, width := len(layer.weight)):
            for reshape in _reshapes_after(head, width, attributes):
                source, dims = reshape.args
                with graph.inserting_before(reshape):
                    size = graph.call_method("size", (source, _axis(source, width)))
                size.meta.update(probe=torch.Tensor.size, example=width, op=reshape.meta["op"])
                reshape.args = source, [*dims[:-1], size]


def _axis(node: fx.Node, width: int) -> int:
    """The axis of size ``width`` if all others but the first have size 1, or else 0."""
    sizes = list(node.meta["example"].shape)
    alone = [size for size in sizes[1:] if size != 1] == [width]
    return sizes.index(width) if alone else 0


def _reshapes_after(node: fx.Node, width: int, attributes: dict[str, Any]) -> Iterator[Any]:
    for user in list(node.users):
        layer = attributes[str(user.target)] if user.op == "call_module" else None
        dims: Any = user.args[-1] if user.args else None
        names_width = user.target is torch.reshape and list(dims[-1:]) == [width]
        if (names_width or user.target in _FUNCTIONS or isinstance(layer, _LAYERS)) and _axis(user, width):
            if names_width:
                yield user
            yield from _reshapes_after(user, width, attributes)
