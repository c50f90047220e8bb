"""Where the names that earlier releases wrote into pickles are now.

A plain ``torch.load`` imports each name's module and reads the name from it. So an import hook gives the
modules listed here a ``__getattr__`` for their old names, and stands in for those that are gone.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "mnn_torch."

# Modules that are gone, and where their names went, unless _NAMES says otherwise.
_MODULES = {
    "importer.program": "graph.program",
    "ops.depth_space": "ops.space.depth",
    "ops.experts": "ops.control.experts",
    "ops.interpolation": "ops.resizing.operators",
    "ops.linear_attention": "ops.attention.linear",
    "ops.matrix": "ops.matrices",
    "ops.patches": "ops.convolution.patches",
    "ops.resample": "ops.resizing.kernels",
    "ops.samples": "graph.samples",
    "ops.shuffle": "engines.fusions.shuffles",
    "ops.sizes": "support.sizes",
    "ops.space_batch": "ops.space.batch",
    "ops.strided_loop": "ops.strided.loop",
    "source": "model.provenance",
    "structure": "model.structure",
}

# Single names that moved or were renamed.
_NAMES = {
    "importer.layers:Layer": "graph.layers:Layer",
    "importer.specs:TensorSpec": "graph.specs:TensorSpec",
    "importer.values:Origin": "graph.origins:Origin",
    "model:Model": "model.module:Model",
    "ops.attention:weigh_values": "engines.fusions.attention:weigh_values",
    "source:Source": "model.provenance:Provenance",
}

_OLD_HOMES = {_PACKAGE + old.partition(":")[0] for old in (*_MODULES, *_NAMES)}


def _find(module: str, name: str) -> Any:
    old = module.removeprefix(_PACKAGE)
    new = _NAMES.get(f"{old}:{name}") or (old in _MODULES and f"{_MODULES[old]}:{name}")
    if not new or name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, new_name = new.split(":")
    return getattr(importlib.import_module(_PACKAGE + home), new_name)


def _add_old_names(module: ModuleType) -> None:
    vars(module)["__getattr__"] = functools.partial(_find, module.__name__)


class _Hook(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _OLD_HOMES:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, others), None)) is None:
            return ModuleSpec(name, self)
        spec.loader, spec.loader_state = self, spec.loader
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        if loader := module.__spec__.loader_state:  # The module is still there, and keeps its own loader.
            module.__loader__ = module.__spec__.loader = loader
            loader.exec_module(module)
        _add_old_names(module)


def install() -> None:
    """Make the old names resolve, in modules that are imported already and in those to come."""
    for name in _OLD_HOMES & sys.modules.keys():
        _add_old_names(sys.modules[name])
    sys.meta_path.insert(0, _Hook())
