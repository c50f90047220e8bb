"""Writing a model's current weights back into the graph that it came from."""

import os
from pathlib import Path

import torch
from torch import nn

from ..format import MNNError
from ..format.errors import printable
from ..model.module import Model
from .atomic import write_model
from .edits import check_edits
from .records import Storage, updated_net
from .report import SaveReport
from .verify import verify

__all__ = ["SaveReport", "Storage", "save"]

_STORAGES = (None, "original", "float32", "fp16", *range(2, 9))


def save(
    model: nn.Module, path: str | os.PathLike[str], *, weights: Storage = None, side_file: bool | None = None
) -> SaveReport:
    """Write an imported model to a ``.mnn`` file. A failure or a kill leaves any old file there whole.

    Args:
        model: What :func:`load` returned, or a copy, on any device, also inside DDP or ``torch.compile``.
        path: Where to write. It may be the file that the model came from.
        weights: By default the file computes what the module does: untouched layers keep their bytes, and a
            changed one becomes float32 if its encoding would round the change. "original" rounds changes
            into each layer's own encoding. "float32", "fp16" or 2 to 8 bits stores every convolution and
            linear layer so. Layers that compute in int8 always stay int8.
        side_file: Whether the weights go in ``PATH.weight``. By default, if the source's did, or past 1 GiB.

    Returns:
        What was written, with the error that any rounding caused.

    Raises:
        MNNError: The file cannot express an edit, or a weight is NaN. The message names the layer.
    """
    if weights not in _STORAGES:
        raise ValueError(f"weights must be 'original', 'float32', 'fp16' or 2 to 8 bits, got {weights!r}")
    imported = unwrap(model)
    name = printable(os.fspath(path), 1000)
    try:
        with torch.no_grad():
            resized = check_edits(imported)
            net = updated_net(imported, resized, weights)
            layers, output_error = verify(imported, net, resized)
        size = write_model(
            Path(path), net, imported.source.external or None if side_file is None else side_file
        )
    except MNNError as error:
        raise MNNError(f"{name}: not saved: {error}") from error
    return SaveReport(name, size, layers, output_error)


def unwrap(model: nn.Module) -> Model:
    """The imported model inside DDP or ``torch.compile``."""
    while not isinstance(model, Model):
        parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
        inner = getattr(model, "module" if parallel else "_orig_mod", None)
        if inner is None:
            raise TypeError(
                f"expected a model from mnn_torch.load, got {type(model).__name__}. If that holds one, "
                "pass it alone; any other module goes to ONNX and through MNN's converter"
            )
        model = inner
    return model
