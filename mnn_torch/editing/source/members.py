"""The statements of ``__init__`` that make layers, parameters and constants, and the tensors for them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...format.errors import MNNError, printable
from ...ops.quantized.rounding import Float32Buffers
from ...support.internals import hooks
from .classes import Instance, Setting
from .layers import arguments, same_settings
from .text import Imports

Parts = list[str | Setting | Instance]

_LITERAL_ELEMENTS = 8


class Members:
    """Writes members, and collects the tensors behind them under the keys of the new ``state_dict``."""

    def __init__(self, imports: Imports, program: Callable[[fx.GraphModule, str, str], Instance]) -> None:
        self.imports, self._program = imports, program
        self.tensors: dict[str, Tensor] = {}
        self.has_scales = False

    def tensor(self, name: str, value: Tensor, prefix: str) -> list[Parts]:
        """A parameter, or a constant: written out if it is short, and else kept with the weights."""
        if not isinstance(value, Tensor):
            return [[f"self.{name} = {self.imports.literal(value)}"]]
        self.tensors[prefix + name] = value
        if isinstance(value, nn.Parameter):
            return [[f"self.{name} = ", *self._parameter(name, value)]]
        if value.numel() > _LITERAL_ELEMENTS:
            return [[f"self.register_buffer({name!r}, ", *self._blank(name, value, "zeros"), ")"]]
        data = [self.imports.literal(value)] if value.numel() else self._blank(name, value, "empty")
        return [[f"self.register_buffer({name!r}, ", *data, ", persistent=False)"]]

    def layer(self, name: str, layer: nn.Module, prefix: str) -> list[Parts]:
        try:
            parts, fresh = self._construct(name, layer, f"{prefix}{name}.")
            lines: list[Parts] = [[f"self.{name} = ", *parts]]
            return lines + list(self._adjustments(name, layer, fresh))
        except MNNError as error:
            raise MNNError(f"cannot write the layer '{printable(prefix + name)}': {error}") from error

    def _construct(self, name: str, layer: nn.Module, prefix: str) -> tuple[Parts, nn.Module]:
        """The call that makes a layer like this one, and what that call gives."""
        if isinstance(layer, fx.GraphModule):
            return [self._program(layer, name, prefix)], layer
        check_hooks(layer)
        self.has_scales |= isinstance(layer, Float32Buffers)
        self.tensors |= {prefix + key: x for key, x in _tensors(layer).items()}
        paths = {child: f"{prefix}{path}." for path, child in layer.named_modules()}

        def spell(key: str, value: Any) -> Parts:
            if isinstance(value, nn.Module):
                return self._construct(key.removesuffix("s"), value, paths[value])[0]
            if isinstance(value, list) and any(isinstance(item, nn.Module) for item in value):
                return ["[", *(part for item in value for part in (*spell(key, item), ", ")), "]"]
            if isinstance(value, Tensor) and value.numel() > _LITERAL_ELEMENTS:
                return self._blank(name, value, "ones")
            return [Setting(name, key, self.imports.literal(value, not isinstance(layer, Float32Buffers)))]

        given = arguments(layer)
        parts: Parts = [self.imports.reference(type(layer)), "("]
        for key, value, positional in given:
            parts += ["" if positional else f"{key}=", *spell(key, value), ", "]
        with torch.device("meta"):
            args, kwargs = [x.value for x in given if x.positional], {k: x for k, x, p in given if not p}
            return [*parts, ")"], type(layer)(*args, **kwargs)

    def _adjustments(self, name: str, layer: nn.Module, fresh: nn.Module) -> Iterator[Parts]:
        """What the layer got after it was made: weights that are frozen, or that its class leaves open."""
        if not same_settings(layer, fresh):
            raise MNNError("its settings are not what its constructor gives")
        made = _tensors(fresh)
        for key, weight in _tensors(layer).items():
            if not isinstance(weight, nn.Parameter):
                continue
            path = attribute(f"{name}.{key}")
            if key not in made or made[key].shape != weight.shape:
                yield [f"{path} = ", *self._parameter(name, weight)]
            elif not weight.requires_grad and made[key] is not weight:
                yield [f"{path}.requires_grad = False"]

    def _parameter(self, name: str, weight: Tensor) -> Parts:
        return [
            "nn.Parameter(",
            *self._blank(name, weight, "zeros"),
            "" if weight.requires_grad else ", requires_grad=False",
            ")",
        ]

    def _blank(self, name: str, like: Tensor, function: str) -> Parts:
        sizes = [part for size in like.shape for part in (Setting(name, "size", f"({size})"), ", ")]
        return [
            f"torch.{function}(",
            *(sizes or ["(), "]),
            "" if like.is_floating_point() else f"dtype={like.dtype}",
            ")",
        ]


def _tensors(layer: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, but for those of subgraphs, which get names of their own."""
    graphs = tuple(f"{path}." for path, part in layer.named_modules() if isinstance(part, fx.GraphModule))
    found = (*layer.named_parameters(remove_duplicate=False), *layer.named_buffers(remove_duplicate=False))
    return {key: x for key, x in found if not key.startswith(graphs)}


def attribute(key: str) -> str:
    """The expression for a ``state_dict`` key."""
    return "self" + "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in key.split("."))


def check_hooks(module: nn.Module) -> None:
    if any(hooks(module, kind) for kind in ("forward", "forward_pre")):
        raise MNNError("it has a forward hook, which source cannot hold; remove the hook")
