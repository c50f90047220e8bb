"""One call of a graph, as it looks when the first axis of some inputs has grown from 1 to ``COUNT``."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...format.schema import Op
from ...graph.traits import Trait, has
from ...ops import movement, normalization

COUNT = 7

_RESHAPES = frozenset(
    {
        *(torch.reshape, torch.flatten, torch.squeeze, torch.unsqueeze),
        *(movement.reshape_keeping_zeros, movement.flatten_to_matrix, movement.squeeze, movement.unsqueeze),
        *(normalization.merge_last, normalization.merge_groups, normalization.reshape_like),
    }
)


class Place(NamedTuple):
    """Where a tensor has the axis that is being followed."""

    axis: int
    run: int
    """Position ``i`` belongs to sample ``i // run % COUNT``. With 0, no position belongs to one sample."""
    merged: bool = False
    """Whether a reshape has joined the axis to another."""


class Tensors:
    """What the longer axis has changed so far. A node that is not in ``values`` is as it was for one."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.attributes = attributes
        """The graph's layers and constants."""
        self.values: dict[fx.Node, Any] = {}
        self.places: dict[fx.Node, Place] = {}
        self.counters: set[fx.Node] = set()
        """The tensors that depend on the length of the axis and not on what it holds, such as an arange."""

    def resolve(self, arguments: Any) -> Any:
        """``arguments`` with each node replaced by its ``meta`` result."""
        return fx.map_arg(arguments, lambda x: self.values[x] if x in self.values else x.meta["example"])

    def varies(self, argument: Any) -> bool:
        return isinstance(argument, fx.Node) and argument in self.values

    def place(self, argument: Any) -> Place | None:
        return self.places.get(argument) if isinstance(argument, fx.Node) else None

    def grown_axes(self, node: fx.Node) -> list[int]:
        """The axes on which a tensor has another size than for one sample."""
        one, many = node.meta["example"], self.resolve(node)
        if not isinstance(many, Tensor) or many.ndim != one.ndim:
            return []
        return [axis for axis in range(one.ndim) if many.shape[axis] != one.shape[axis]]

    def is_joined(self, argument: Any) -> bool:
        """Whether a tensor is laid out as its single results joined on axis 0."""
        place = self.place(argument)
        return place is not None and place[:2] == (0, argument.meta["example"].shape[0])

    def is_length(self, argument: Any) -> bool:
        """Whether an argument is the length of the axis, give or take a constant."""
        many = self.values[argument] if self.varies(argument) else None
        return isinstance(many, int) and many - argument.meta["example"] == COUNT - 1


@dataclass
class Step:
    """A call that the longer axis reaches."""

    node: fx.Node
    op: Op
    """The op of the file that it is part of."""
    layer: Any
    """The module that it calls, or None."""
    tensors: Tensors
    args: tuple[Any, ...]
    """What it will be probed with. A repair replaces them."""

    @property
    def callee(self) -> Any:
        """The function, or the class of the layer."""
        return self.node.target if self.layer is None else type(self.layer)

    @property
    def reshapes(self) -> bool:
        """Whether it keeps every element in its place in flat order."""
        return self.callee in _RESHAPES

    @property
    def sources(self) -> list[fx.Node]:
        """The operands that hold the axis."""
        return [x for x in self.node.all_input_nodes if x in self.tensors.places]

    def has(self, trait: Trait) -> bool:
        return has(self.op.type, trait)

    def place(self, position: int) -> Place | None:
        """Where an argument has the axis."""
        return self.tensors.place(self.args[position])

    def value(self, position: int) -> Any:
        return self.tensors.resolve(self.args[position])
