"""The facts about a model's layers that its shortcut rests on, in a form that is quick to check each call."""

import operator
from itertools import chain
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from ...graph.activations import settings_of
from ...support import internals

_OWN_MODULES = ("torch.nn.", "mnn_torch.")
# What a layer's call goes through and the shortcut does not, besides each class's ``forward``.
_PASSED_OVER = (
    *((nn.Module, name) for name in internals.CALL_METHODS),
    (nn.Conv2d, internals.CONVOLUTION_METHOD),
    *((F, name) for name in ("conv2d", "relu", "hardtanh", "leaky_relu")),
    *((torch, name) for name in ("relu", "sigmoid", "tanh")),
)
_LACKS_OWN_CODE = operator.methodcaller(
    "isdisjoint", ("forward", internals.COMPILED_CALL, internals.CONVOLUTION_METHOD)
)


class Snapshot:
    """A model's modules at every depth, with their classes, their code and the activations' settings."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = list(model.modules())[1:]
        self._attributes = list(map(vars, self._layers))
        self._keys = [attributes.keys() for attributes in self._attributes]
        parents = [model, *(layer for layer in self._layers if internals.children_in(vars(layer)))]
        self._parents = list(map(vars, parents))
        kinds = {type(layer) for layer in self._layers if not isinstance(layer, fx.GraphModule)}
        self._owners, self._methods = zip(*_PASSED_OVER, *((kind, "forward") for kind in kinds), strict=True)
        settings = [(vars(layer), name) for layer in self._layers for name in settings_of(layer)]
        self._holders, self._names = [pair[0] for pair in settings], [pair[1] for pair in settings]
        self._facts = self._read()
        code = map(getattr, self._owners, self._methods)
        self.is_stock = all(kind.__module__.startswith(_OWN_MODULES) for kind in kinds) and all(
            map(_is_stock, code)
        )
        """Whether all the code is torch's or ours. A user's own could tell the shortcut from the graph."""

    def is_current(self) -> bool:
        return self._read() == self._facts

    def is_watched(self) -> bool:
        """Whether a hook, code set on one layer or a ``TorchFunctionMode`` expects to see the calls."""
        return (
            internals.any_hooks(self._attributes)
            or not all(map(_LACKS_OWN_CODE, self._keys))
            or internals.in_function_mode()
        )

    def _read(self) -> list[Any]:
        return [
            *chain.from_iterable(map(dict.values, map(internals.children_in, self._parents))),
            *map(type, self._layers),
            *map(getattr, self._owners, self._methods),
            *map(dict.get, self._holders, self._names),
        ]


def _is_stock(function: object) -> bool:
    # A wrapper may copy a function's name and module, but not its globals.
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__", "").startswith(_OWN_MODULES)
    return isinstance(function, BuiltinFunctionType)
