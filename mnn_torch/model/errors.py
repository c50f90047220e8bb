"""Saying in which layer a call failed."""

from collections.abc import Iterable
from typing import Any

from ..format.errors import printable
from ..graph.annotations import layer_behind
from ..graph.code import Code

FAILURES = (RuntimeError, ValueError, IndexError, TypeError, ZeroDivisionError)
"""What torch and our operators raise. Their subclasses mean more, and are left as they are."""


def name_layer(error: Exception, model: Any, codes: Iterable[Code]) -> None:
    """Put the failed layer at the start of the error's message, or in a note if that is not plain text."""
    node = next(filter(None, (code.failed_node(error) for code in codes)), None)
    if node is None:
        return
    layer = layer_behind(model, node)
    place = f"{layer.type} layer '{printable(layer.name)}'" if layer else f"node '{node.name}'"
    if type(error) in FAILURES and len(error.args) == 1:
        error.args = (f"{place}: {error}",)
    else:
        error.add_note(f"in {place}")
