"""Language models from MNN-LLM folders, as ``transformers`` models."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..support.extras import require

__all__ = ["MNNForCausalLM", "load", "save"]

if TYPE_CHECKING or find_spec("transformers"):  # Without it, a folder can still be inspected.
    from .loading import load
    from .model import MNNForCausalLM
    from .saving import save


def __getattr__(name: str) -> Any:
    if name in __all__:
        require("llm", "transformers")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
