"""Finding the edits to a model that its file cannot express."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, fx, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.weight_norm import WeightNorm

from ..format.errors import MNNError
from ..model.module import Model
from ..model.structure import Part, calls
from ..ops import Scale
from ..support.internals import forward_hook_tables, hooks

RESIZABLE = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
"""Layers that may be replaced by one of another width."""

_PER_CHANNEL = (Scale, nn.PReLU)
_WIDTHS = ("in_channels", "out_channels", "in_features", "out_features", "groups")
_COUNTS = ("channels", "num_parameters")
_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "padding_mode", "output_padding")
_WEIGHT_HOOKS = (prune.BasePruningMethod, WeightNorm)


class EditError(MNNError):
    """The model was changed in a way that its file's graph cannot express."""


def check_edits(model: Model) -> set[str]:
    """Raise for an edit that cannot be saved, and name the layers and lone parameters whose width changed."""
    modules = dict(_modules(model))
    if added := next(
        (name for name in modules if name not in model._structure and _is_new(name, model, modules)), None
    ):
        raise EditError(f"layer '{added}' was added, and the file's graph has no place for it")
    resized: set[str] = set()
    for name, part in model._structure.items():
        if name not in modules:
            raise EditError(f"layer '{name}' was removed")
        module = modules[name]
        for hook in hooks(module, "forward_pre"):
            if isinstance(hook, _WEIGHT_HOOKS):
                hook(module, ())  # Their weight is only brought up to date by a call.
        resized.update(_check_layer(name, part, module))
    return resized


def hooked_layers(model: Model) -> list[str]:
    """The modules with forward hooks, which may change what they compute."""
    return [
        name or "the model itself"
        for name, module in model.named_modules()
        if not all(map(_supplies_weights, (*hooks(module, "forward"), *hooks(module, "forward_pre"))))
    ]


def _supplies_weights(hook: object) -> bool:
    """Pruning and weight norm compute a layer's weights in hooks, and FSDP gathers and frees them there."""
    home = getattr(hook, "__module__", None) or ""
    return isinstance(hook, _WEIGHT_HOOKS) or home.startswith("torch.distributed.fsdp.")


@contextlib.contextmanager
def without_hooks(model: Model) -> Iterator[None]:
    """Set aside, for a while, the hooks that :func:`hooked_layers` finds."""
    tables = [table for module in model.modules() for table in forward_hook_tables(module)]
    before = [(table, dict(table)) for table in tables if table]
    try:
        for table, items in before:
            for key in [key for key, hook in items.items() if not _supplies_weights(hook)]:
                del table[key]
        yield
    finally:
        for table, items in before:
            table.clear()
            table.update(items)


def _modules(model: Model) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules(remove_duplicate=False):
        if "parametrizations" not in name.split("."):
            yield name, module


def _is_new(name: str, model: Model, modules: dict[str, nn.Module]) -> bool:
    """Whether a module stands beside the imported ones, rather than inside one that replaced them."""
    parent = name.rpartition(".")[0]
    return parent in model._structure and isinstance(modules[parent], model._structure[parent].kind)


def _check_layer(name: str, part: Part, module: nn.Module) -> Iterator[str]:
    stock = next((kind for kind in RESIZABLE if issubclass(part.kind, kind)), None)
    if part.kind is fx.GraphModule and isinstance(module, fx.GraphModule):
        _check_calls(name, part, module)
    elif getattr(module.forward, "__func__", None) not in (part.kind.forward, stock and stock.forward):
        found = parametrize.type_before_parametrizations(module).__name__
        raise EditError(
            f"layer '{name}' is now a {found} with another forward, but the file has a {part.kind.__name__}"
        )
    free = _WIDTHS if stock else _COUNTS if part.kind in _PER_CHANNEL else ()
    replaced = stock is not None and not isinstance(module, part.kind)
    for key, before in part.settings.items():
        now = getattr(module, key, None)
        if now != before and before == before and key not in free and (key in _GEOMETRY or not replaced):
            raise EditError(f"layer '{name}' now has {key}={now!r}, but the file has {before!r}")
    if isinstance(module, RESIZABLE):
        if tuple(module.weight.shape) != part.shapes["weight"]:
            yield name
        return
    own = {key.removesuffix("_orig") for key, _ in module.named_parameters(recurse=False)}
    for key in sorted(own | part.shapes.keys()):
        tensor, stored = getattr(module, key, None), part.shapes.get(key)
        shape = tuple(tensor.shape) if isinstance(tensor, Tensor) else None
        if shape == stored:
            continue
        # What holds a number for each channel has to follow a layer of another width.
        if not (shape and stored and len(shape) == len(stored) and (free or not name)):
            path = f"{name}.{key}".lstrip(".")
            raise EditError(f"parameter '{path}' has the shape {shape}, but the file has {stored}")
        yield name or key


def _check_calls(name: str, part: Part, module: fx.GraphModule) -> None:
    for node, now, before in zip(module.graph.nodes, calls(module), (*part.calls, None), strict=False):
        if now != before:
            place = f"{name}.{node.target if node.op == 'call_module' else node.name}".lstrip(".")
            raise EditError(f"the graph was edited at '{place}'; only weights can be saved")
