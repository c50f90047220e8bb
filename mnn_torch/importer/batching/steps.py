"""One call of a graph, as it looks when the first axis of some inputs has grown from 1 to ``COUNT``."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...format.schema import Op
from ...graph.nodes import layer_of
from ...graph.traits import TRAITS, Trait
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
        return (
            self._result(arguments) if isinstance(arguments, fx.Node) else fx.map_arg(arguments, self._result)
        )

    def _result(self, node: fx.Node) -> Any:
        return self.values[node] if node in self.values else node.meta["example"]

    def varies(self, argument: Any) -> bool:
        return isinstance(argument, fx.Node) and argument in self.values

    def place(self, argument: Any) -> Place | None:
        return self.places.get(argument) if isinstance(argument, fx.Node) else None

    def grown_axes(self, node: fx.Node) -> list[int]:
        """The axes on which a tensor has another size than for one sample."""
        one, many = node.meta["example"], self.resolve(node)
        if not isinstance(many, Tensor) or many.ndim != one.ndim:
            return []
        return [axis for axis, (a, b) in enumerate(zip(one.shape, many.shape, strict=True)) if a != b]

    def is_joined(self, argument: Any) -> bool:
        """Whether a tensor is laid out as its single results joined on axis 0."""
        place = self.place(argument)
        return place is not None and place[:2] == (0, argument.meta["example"].shape[0])

    def is_length(self, argument: Any) -> bool:
        """Whether an argument is the length of the axis, give or take a constant."""
        many = self.values[argument] if self.varies(argument) else None
        return isinstance(many, int) and many - argument.meta["example"] == COUNT - 1


class Step:
    """A call that the longer axis reaches, which is part of the file's op ``op``."""

    def __init__(self, node: fx.Node, op: Op, tensors: Tensors) -> None:
        self.node, self.op, self.tensors = node, op, tensors
        self.layer = layer_of(node, tensors.attributes)
        self.callee: Any = node.target if self.layer is None else type(self.layer)
        """The function, or the class of the layer."""
        self.args: tuple[Any, ...] = node.args
        """What it will be probed with. A repair replaces them."""
        self.reshapes = self.callee in _RESHAPES
        """Whether it keeps every element in its place in flat order."""
        self.sources = [x for x in node.all_input_nodes if x in tensors.places]
        """The operands that hold the axis."""
        self._traits = TRAITS.get(op.type.name, Trait.NONE)

    def has(self, trait: Trait) -> bool:
        return trait in self._traits

    def place(self, position: int) -> Place | None:
        """Where an argument has the axis."""
        return self.tensors.place(self.args[position])

    def value(self, position: int) -> Any:
        return self.tensors.resolve(self.args[position])
