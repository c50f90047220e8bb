"""Writing a model as a ``.mnn`` file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..format import MNNError
from ..format.errors import printable
from ..model.module import Model
from .atomic import write_packed
from .report import SaveReport
from .rewriting import rewrite
from .storage import Storage, Storages, check_storages

__all__ = ["SaveReport", "Storage", "save"]


def save(
    model: nn.Module,
    path: str | os.PathLike[str],
    inputs: Tensor | Sequence[Tensor] | None = None,
    *,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    weights: Storages = None,
    side_file: bool | None = None,
) -> SaveReport:
    """Write an imported model to a ``.mnn`` file. A failure or a kill leaves any old file there whole.

    Args:
        model: What :func:`load` returned, or a copy, on any device, also inside DDP or ``torch.compile``.
        path: Where to write. It may be the file that the model came from.
        inputs: Examples to check the file on, and to measure any rounding with. By default, random ones.
        dynamic_shapes: As in ``torch.export``. An imported graph needs none: it keeps its own free sizes.
        input_names: The inputs' names in the file, in order.
        output_names: The same for the outputs.
        weights: By default the file computes what the module does: untouched layers keep their bytes, and a
            changed one becomes float32 if its encoding would round the change. "original" rounds changes
            into each layer's own encoding. "float32", "fp16" or 2 to 8 bits stores every convolution and
            linear layer so. Layers that compute in int8 always stay int8. A dictionary gives one of these
            for each layer that it names, and under "" for the rest.
        side_file: Whether the weights go in ``PATH.weight``. By default, if the source's did, or past 1 GiB.

    Returns:
        What was written, with the error that any rounding caused.

    Raises:
        MNNError: The file cannot express an edit, or a weight is not finite. The message names the layer.
    """
    imported = unwrap(model)
    check_storages(weights, imported)
    examples = (inputs,) if isinstance(inputs, Tensor) else inputs
    name = printable(os.fspath(path), 1000)
    try:
        with torch.no_grad():
            packed, report = rewrite(imported, name, examples, input_names, output_names, weights, side_file)
        write_packed(Path(path), packed)
    except MNNError as error:
        raise MNNError(f"{name}: not saved: {error}") from error
    return report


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
