"""Alibaba MNN models and operators as ordinary PyTorch modules."""

import importlib
from typing import TYPE_CHECKING, Any

from .model import migrations

if TYPE_CHECKING:
    from . import llm as llm
    from . import ops as ops
    from .comparing import compare as compare
    from .editing.heads import replace_head as replace_head
    from .editing.source import to_source as to_source
    from .exporting import export_onnx as export_onnx
    from .format.errors import MNNError as MNNError
    from .graph.specs import TensorSpec as TensorSpec
    from .model.inputs import InputError as InputError
    from .model.loading import load as load
    from .model.loading import supported_ops as supported_ops
    from .model.module import Model as Model
    from .optimizing import optimize as optimize
    from .quantizing import quantize as quantize
    from .reporting.summaries import summary as summary
    from .saving import save as save

# Imported on first use, so that the command line and the format layer start without torch.
_HOMES = {
    "InputError": ".model.inputs",
    "MNNError": ".format.errors",
    "Model": ".model.module",
    "TensorSpec": ".graph.specs",
    "compare": ".comparing",
    "export_onnx": ".exporting",
    "load": ".model.loading",
    "replace_head": ".editing.heads",
    "optimize": ".optimizing",
    "quantize": ".quantizing",
    "save": ".saving",
    "summary": ".reporting.summaries",
    "supported_ops": ".model.loading",
    "to_source": ".editing.source",
}
__all__ = ["ops", *_HOMES]

migrations.install()


def __getattr__(name: str) -> Any:
    if name in ("llm", "ops"):
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted(__all__)
