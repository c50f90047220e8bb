"""Writing a model as a ``.mnn`` file."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..checking.signature import unwrapped
from ..format import MNNError
from ..format.errors import printable
from ..model.module import Model
from .atomic import write_packed
from .edits import EditError
from .packing import Packed
from .report import SaveReport
from .rewriting import rewrite
from .sources import check_sources
from .storage import Storage, Storages, check_storages

__all__ = ["SaveReport", "Storage", "save"]


def save(
    model: nn.Module,
    path: str | os.PathLike[str],
    inputs: Tensor | Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    weights: Storages = None,
    side_file: bool | None = None,
) -> SaveReport:
    """Write a module to a ``.mnn`` file. A failure or a kill leaves any old file there whole.

    An imported model goes back into its own graph if that can hold its edits. Any other module is traced
    as it runs in eval mode, and the file is checked against it, also in MNN if that is installed.

    Args:
        model: Any module, on any device, also inside DDP or ``torch.compile``. It is left as it is.
        path: Where to write. It may be the file that the model came from.
        inputs: The arguments to trace and check with, as a tuple or by name. An imported model needs none.
        dynamic_shapes: The free sizes, as in ``torch.export``. An imported model keeps its own.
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
        MNNError: The module cannot be traced, has ops that MNN lacks or a weight that is not finite, or
            the file would compute something else. The message names the cause.
    """
    module = unwrapped(model)
    check_storages(weights, module)
    name = printable(os.fspath(path), 1000)
    try:
        check_sources(Path(path), module)
        packed, report = _encode(
            module, name, inputs, dynamic_shapes, input_names, output_names, weights, side_file
        )
        write_packed(Path(path), packed)
    except MNNError as error:
        raise MNNError(f"{name}: not saved: {error}") from error
    return report


def _encode(
    module: nn.Module, name: str, inputs: Any, dynamic_shapes: Any, *options: Any
) -> tuple[Packed, SaveReport]:
    if isinstance(module, Model):
        with contextlib.suppress(EditError), torch.no_grad():
            return rewrite(module, name, (inputs,) if isinstance(inputs, Tensor) else inputs, *options)
        inputs = module.example_inputs() if inputs is None else inputs
        if dynamic_shapes is None:
            free = [[axis for axis, size in enumerate(spec.shape) if size < 0] for spec in module.input_specs]
            dynamic_shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free]
    elif inputs is None:
        raise TypeError(
            f"a {type(module).__name__} is saved by tracing, which needs examples: save(module, path, (x,))"
        )
    from .tracing import trace  # torch.export takes a second or two to import.

    return trace(module, name, inputs, dynamic_shapes, *options)


def unwrap(model: nn.Module) -> Model:
    """The imported model inside DDP or ``torch.compile``."""
    if not isinstance(module := unwrapped(model), Model):
        raise TypeError(
            f"expected a model from mnn_torch.load, got {type(module).__name__}. If that holds one, "
            "pass it alone; mnn_torch.save writes a file from any other module"
        )
    return module
