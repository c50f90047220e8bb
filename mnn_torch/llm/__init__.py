"""Language models from MNN-LLM folders, as ``transformers`` models."""

import importlib
from typing import TYPE_CHECKING, Any

from ..support.extras import require

if TYPE_CHECKING:
    from .loading import load as load
    from .model import MNNForCausalLM as MNNForCausalLM
    from .saving import save as save

# Imported on first use, so that a folder can be inspected without transformers.
_HOMES = {"MNNForCausalLM": ".model", "load": ".loading", "save": ".saving"}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("llm", "transformers")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
