"""Reading weights as training scripts save them."""

import re
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..format.errors import MNNError

# DistributedDataParallel's and torch.compile's. No layer is ever named so.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")


def read_checkpoint(path: str) -> dict[str, Tensor]:
    """The tensors of a safetensors file or of a saved ``state_dict``, under the model's own keys."""
    state = _read(path)
    if isinstance(state, dict) and not _is_state_dict(state):
        inner = [name for name, item in state.items() if _is_state_dict(item) and item]
        if len(inner) > 1:
            raise MNNError(f"{path}: holds several sets of weights ({', '.join(map(str, inner))}); save one")
        state = state[inner[0]] if inner else state
    if not _is_state_dict(state):
        raise MNNError(f"{path}: holds no state_dict")
    tensors = {_WRAPPERS.sub("", name): x.detach() for name, x in state.items()}
    if len(tensors) < len(state):
        raise MNNError(f"{path}: holds a weight twice, with and without a wrapper's prefix")
    return tensors


def _read(path: str) -> Any:
    with open(path, "rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if is_safetensors or path.endswith(".safetensors"):
        try:
            return load_file(path)
        except SafetensorError as error:
            raise MNNError(f"{path}: not a readable safetensors file: {error}") from error
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler lets through whatever a damaged file causes.
        raise MNNError(
            f"{path}: neither a safetensors file nor plain tensors from torch.save; "
            "for a whole model, save its state_dict()"
        ) from error


def _is_state_dict(item: Any) -> bool:
    return isinstance(item, dict) and all(
        isinstance(k, str) and isinstance(x, Tensor) for k, x in item.items()
    )
