"""Writing a model as Python source that a person can read and change."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...format.errors import MNNError, printable
from ...model.module import Model
from ...model.rounded import with_stock_layers
from ...saving.atomic import replacing
from ...support import sizes
from .network import network
from .trials import check_results

CODE, WEIGHTS = "model.py", "weights.safetensors"
_CHECKSUM = "model.py sha256"


def to_source(model: Model, folder: str | os.PathLike[str]) -> Path:
    """Write ``model.py``, with the class ``Net``, and ``weights.safetensors``, and return the first's path.

    Args:
        model: An imported model, with its weights and layers as they are now.
        folder: Where to write. It is made if need be.

    Raises:
        MNNError: The model has a part that source cannot hold, or the folder has files of those names
            that were changed since they were written.
    """
    if not isinstance(model, Model):
        raise TypeError(f"to_source needs a model from mnn_torch.load, got {type(model).__name__}")
    code, weights = Path(folder, CODE), Path(folder, WEIGHTS)
    _check_replaceable(code, weights)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
        text, tensors = network(with_stock_layers(model))
        scope: dict[str, Any] = {"__name__": "model"}
        exec(compile(text, CODE, "exec"), scope)
        net = scope["Net"]()
        state = {key: _stored(tensors[key], x) for key, x in net.state_dict().items()}
        net.load_state_dict(state)
        check_results(model, net)
    content = text.encode()
    code.parent.mkdir(parents=True, exist_ok=True)
    with replacing(code) as code_file, replacing(weights) as weights_file:
        weights_file.write(safetensors.torch.save(state, {_CHECKSUM: hashlib.sha256(content).hexdigest()}))
        code_file.write(content)
    return code


def _stored(tensor: Tensor, like: Tensor) -> Tensor:
    return sizes.own_copy(tensor.detach().cpu().to(like.dtype))


def _check_replaceable(code: Path, weights: Path) -> None:
    """The files are meant to be edited and trained, and that work must not be lost."""
    written = None
    with contextlib.suppress(OSError, SafetensorError), safe_open(weights, "pt") as file:
        written = (file.metadata() or {}).get(_CHECKSUM)
    if weights.exists() and not written:
        changed = weights
    elif code.exists() and hashlib.sha256(code.read_bytes()).hexdigest() != written:
        changed = code
    else:
        return
    raise MNNError(
        f"{printable(str(changed), 1000)} is not as to_source left it; move it, or choose another folder"
    )
