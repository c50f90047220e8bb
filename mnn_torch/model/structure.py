"""A record of a model's graph and layer settings as imported, so that later edits can be told."""

import zlib
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

_SCALARS = frozenset({int, float, bool, str, type(None)})
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


class Part(NamedTuple):
    """One module of a model, apart from its weights and its children."""

    kind: type[nn.Module]
    settings: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    """Of its own parameters."""
    calls: tuple[int, ...]
    """A checksum of each node, if it is a graph."""


def structure(model: nn.Module) -> dict[str, Part]:
    """The parts of a model by qualified name."""
    return {name: _part(module) for name, module in model.named_modules()}


def calls(module: fx.GraphModule) -> tuple[int, ...]:
    position = {node: index for index, node in enumerate(module.graph.nodes)}
    texts = (
        (
            node.op,
            getattr(node.target, "__name__", node.target),
            fx.map_arg((node.args, node.kwargs), position.__getitem__),
        )
        for node in position
    )
    return tuple(zlib.crc32(repr(text).encode()) for text in texts)


def _part(module: nn.Module) -> Part:
    if isinstance(module, fx.GraphModule):
        shapes = {name: tuple(x.shape) for name, x in module.named_parameters(recurse=False)}
        return Part(fx.GraphModule, {}, shapes, calls(module))
    shapes = {name: tuple(x.shape) for name, x in module._parameters.items() if x is not None}
    settings = {
        key: item
        for key, item in vars(module).items()
        if key not in _OF_ANY_MODULE and key[:1] != "_" and (type(item) in _SCALARS or _is_plain(item))
    }
    return Part(type(module), settings, shapes, ())


def _is_plain(item: Any) -> bool:
    """Whether a value is a setting, which compares by value, unlike state and tables."""
    if isinstance(item, tuple):
        return _SCALARS.issuperset(map(type, item)) or all(map(_is_plain, item))
    if isinstance(item, Tensor | list | dict):
        return False
    return item is None or isinstance(item, int | float | str) or hasattr(item, "__dataclass_fields__")
