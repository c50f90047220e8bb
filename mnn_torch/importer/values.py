"""What the importer knows about each tensor and size while it builds a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ..ops.layout import Layout


@dataclass(frozen=True)
class Sym:
    """A Python number that is only known when the model runs, such as a size."""

    node: fx.Node
    probe: int | float
    """Its value at the probe's input sizes, or a stand-in if it is not ``exact``."""
    exact: bool = True
    """False when it depends on the data in a tensor."""


Scalar = int | float | Sym


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the file. At least one of ``node``, ``const`` and ``scalars`` says what is in it."""

    meta: Tensor
    """A ``meta`` tensor of its dtype and rank. The sizes are the probe's: never put them in the graph."""
    layout: Layout
    node: fx.Node | None = None
    const: Tensor | None = None
    scalars: tuple[Scalar, ...] | None = None
    """Its elements as Python numbers, flat, for a short tensor that is computed from sizes."""
    learned: frozenset[str] = frozenset()
    """The parameters that ``const`` or ``scalars`` were computed from."""
    exact: bool = True
    """False when its sizes depend on data, so that those of ``meta`` are stand-ins."""
    guard: Callable[["Value"], None] | None = None
    """Set when even the rank is a guess. It makes the graph check the rank once a lowering relies on it."""

    @property
    def rank(self) -> int:
        if self.guard:
            self.guard(self)
        return self.meta.ndim

    @property
    def has_open_rank(self) -> bool:
        """Whether data may decide the rank. Then a guess is worth little, and lowerings do without one."""
        return self.guard is not None and not self.exact

    @property
    def dtype(self) -> torch.dtype:
        return self.meta.dtype

    @property
    def is_static(self) -> bool:
        """Whether the shape is the same for every input."""
        return self.const is not None or self.scalars is not None

    @property
    def elements(self) -> list[Scalar]:
        """The numbers in a static value, flat. To use them as settings, call ``Builder.numbers``."""
        return self.const.flatten().tolist() if self.const is not None else list(self.scalars or ())

    def tagged(self, layout: Layout) -> "Value":
        """The same tensor under another layout tag."""
        other = object.__new__(type(self))  # dataclasses.replace takes 15 calls.
        vars(other).update(vars(self), layout=layout)
        return other


@dataclass(frozen=True)
class Stored:
    """Learned numbers, shaped for torch but in the file's order, and the field of the op that holds them."""

    field: str
    values: np.ndarray


_SEQUENCES = (tuple, list)
_OPERANDS = frozenset({Value, Sym})
_PLAIN = frozenset({int, float, bool, str, type(None)})
"""Most arguments are one or the other. They are told by type alone, which spares a call for each."""


def operands(tree: Any) -> list[Value | Sym]:
    """Every value and symbol in nested arguments."""
    found: list[Value | Sym] = []
    substitute(tree, found.append)
    return found


def substitute(tree: Any, function: Callable[[Any], Any]) -> Any:
    """Nested arguments with ``function`` applied to each value and symbol."""
    if isinstance(tree, _SEQUENCES):
        items = [
            x if type(x) in _PLAIN else function(x) if type(x) in _OPERANDS else substitute(x, function)
            for x in tree
        ]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {key: substitute(item, function) for key, item in tree.items()} if tree else {}
    if isinstance(tree, Value | Sym):
        return function(tree)
    if isinstance(tree, slice):
        return slice(*substitute((tree.start, tree.stop, tree.step), function))
    return tree.item() if isinstance(tree, np.generic) else tree
