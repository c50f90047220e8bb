"""Giving a model the graph of another import, while it keeps its own layers and parameters."""

from collections.abc import Mapping

from torch import Tensor, nn

from ..format.errors import MNNError
from ..model.module import Model

Part = nn.Module | nn.Parameter

_DESCRIPTION = ("origins", "source", "layers", "output_specs", "batching")


def adopt(model: Model, fresh: Model, parts: Mapping[str, Part]) -> None:
    """Make ``model`` compute as ``fresh`` does, with ``parts`` in the place of its own of those names.

    Its other layers and parameters stay the same objects, so optimisers, hooks and frozen flags hold.
    """
    old, new = _used(model), _used(fresh.to(model._anchor).train(model.training))
    own = {name for name, item in old.items() if isinstance(item, Part)}
    if lost := [name for name in own if not isinstance(new.get(name), Part) and _learns(old[name])]:
        raise MNNError(f"'{min(lost)}' would no longer be a weight")
    kept = own.intersection(new).difference(parts)
    for name in old.keys() - kept - parts.keys():
        delattr(model, name)
    for name, item in new.items():
        if name in parts or (name not in kept and isinstance(item, Part)):
            setattr(model, name, parts.get(name, item))
        elif name not in kept and isinstance(item, Tensor):
            model.register_buffer(name, item, persistent=False)
    for name in _DESCRIPTION:
        setattr(model, name, getattr(fresh, name))

    def is_kept(name: str) -> bool:
        return name.partition(".")[0] in kept

    structure = {name: part for name, part in fresh._structure.items() if not is_kept(name)}
    model._structure = structure | {name: part for name, part in model._structure.items() if is_kept(name)}
    model.graph = fresh.graph


def _used(model: Model) -> dict[str, nn.Module | Tensor]:
    """What the graph refers to, by name."""
    names = [node.target for node in model.graph.nodes if node.op in ("get_attr", "call_module")]
    return {name: getattr(model, name) for name in names if name != "_anchor"}


def _learns(item: nn.Module | Tensor) -> bool:
    return not isinstance(item, nn.Module) or any(True for _ in item.parameters())
