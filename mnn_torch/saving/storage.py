"""The ``weights=`` argument of a save."""

from collections.abc import Mapping
from typing import Literal

from torch import nn

Storage = Literal["original", "float32", "fp16", 2, 3, 4, 5, 6, 7, 8] | None
Storages = Storage | Mapping[str, Storage]
"""One for all layers, or one for each named module and all that is in it. "" names the whole model."""

_STORAGES = (None, "original", "float32", "fp16", *range(2, 9))


def check_storages(weights: Storages, model: nn.Module) -> None:
    by_layer = weights if isinstance(weights, Mapping) else {"": weights}
    named = (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    known = {name for name, _ in named}
    for name, storage in by_layer.items():
        if storage not in _STORAGES:
            raise ValueError(f"weights must be 'original', 'float32', 'fp16' or 2 to 8 bits, got {storage!r}")
        if name not in known:
            raise ValueError(f"weights names {name!r}, but the model has no such layer or parameter")


def storage_for(weights: Storages, name: str) -> Storage:
    """The storage of the parameter or module ``name``: its own entry, or that of the nearest one around it.

    >>> storage_for({"": 4, "head": "fp16"}, "head.weight"), storage_for({"": 4, "head": "fp16"}, "header")
    ('fp16', 4)
    """
    if not isinstance(weights, Mapping):
        return weights
    while name and name not in weights:
        name = name.rpartition(".")[0]
    return weights.get(name)
