"""A record of each op of the file's main graph."""

from typing import NamedTuple

from .specs import TensorSpec


class Layer(NamedTuple):
    """An op of the main graph."""

    position: int
    name: str
    """As in the file."""
    identifier: str
    """Its name in the module and in ``state_dict`` keys."""
    type: str
    inputs: tuple[str, ...]
    outputs: tuple[TensorSpec, ...]
    """At the example inputs' sizes, with -1 for a size that depends on data. Empty if it was not imported."""
    storage: str
    flops: int
    folded: bool
    """Whether it is a constant or arithmetic on sizes, which costs nothing when the model runs."""
