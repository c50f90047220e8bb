"""Layers that can remember earlier calls, and the switch that lets them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class Stateful(nn.Module):
    """A layer whose ``state`` outlives a call only inside :func:`stateful`. A copy starts afresh."""

    carrying = False
    state: tuple[Tensor, ...] | None = None

    def remember(self, *state: Tensor) -> None:
        if self.carrying:
            self.state = state

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"carrying": False, "state": None}


def reset_state(model: nn.Module) -> None:
    """Make every layer of ``model`` forget the calls so far."""
    for layer in model.modules():
        if isinstance(layer, Stateful):
            layer.state = None


@contextmanager
def stateful(model: nn.Module) -> Iterator[None]:
    """Let the layers of ``model`` carry state from call to call. The outermost block clears it as it ends."""
    layers = [layer for layer in model.modules() if isinstance(layer, Stateful) and not layer.carrying]
    for layer in layers:
        layer.carrying = True
    try:
        yield
    finally:
        for layer in layers:
            layer.carrying, layer.state = False, None
