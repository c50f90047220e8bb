"""Letting the reshapes after a classifier read its width, so that another layer can be assigned."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from ..format.schema import Op
from ..graph.nodes import layer_of
from ..graph.traits import Trait, has


def follow_widths(ops: Sequence[Op], graph: fx.Graph, attributes: dict[str, Any]) -> None:
    """Where a reshape ends in the width of a layer with one pixel, take that size from its input."""
    for head in graph.find_nodes(op="call_module"):
        layer = attributes[str(head.target)]
        if isinstance(layer, nn.Conv2d | nn.Linear) and _axis(head, width := len(layer.weight)):
            for reshape in _reshapes_after(head, width, ops, attributes):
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


def _reshapes_after(
    node: fx.Node, width: int, ops: Sequence[Op], attributes: dict[str, Any]
) -> Iterator[Any]:
    for user in list(node.users):
        if user.op == "output" or not isinstance(user.meta["example"], torch.Tensor):
            continue
        kind = ops[user.meta["op"]].type
        dims: Any = user.args[-1] if user.args else None
        is_layer = isinstance(layer_of(user, attributes), nn.Conv2d | nn.Linear)
        # The rest of the head's own op is a fused activation, a rounding or a view.
        passes = user.meta["op"] == node.meta["op"] or has(kind, Trait.KEEPS_WIDTH | Trait.VIEW)
        if passes and not is_layer and not has(kind, Trait.BROADCASTS) and _axis(user, width):
            if user.target is torch.reshape and list(dims[-1:]) == [width]:
                yield user
            yield from _reshapes_after(user, width, ops, attributes)
