"""Writing a model as an ONNX file that has been checked in ONNX Runtime."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..checking.metrics import rounds_activations
from ..checking.precision import full_precision
from ..checking.signature import for_inference, unwrapped
from ..checking.trials import INT8_TOLERANCE, TOLERANCE
from ..format.errors import MNNError
from ..model.module import Model
from ..support.extras import require
from .int8 import quantized_ops
from .subjects import from_import, from_module
from .writing import ExportError, OnnxReport, write

__all__ = ["ExportError", "OnnxReport", "export_onnx"]


def export_onnx(
    model: nn.Module,
    path: str | os.PathLike[str],
    inputs: Tensor | Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    free_batch: bool | None = None,
    free_sizes: bool = True,
    opset: int | None = None,
    tolerance: float | None = None,
    progress: bool = True,
) -> OnnxReport:
    """Write ``model`` as float32 ONNX, as it runs in eval mode, and check it in ONNX Runtime.

    Args:
        model: Any module. It stays as it is.
        path: The file to write. It is only replaced once every check has passed.
        inputs: Examples to trace and check with. An imported model needs none.
        dynamic_shapes: The free sizes, as in ``torch.export``. By default, an imported model's own.
        input_names: The inputs' names, in order. An imported model keeps those of its file.
        output_names: The same for the outputs.
        free_batch: Whether the ONNX model takes any number of samples. By default it does where it can.
        free_sizes: Whether the file's free dimensions stay free. Otherwise they are those of ``inputs``.
        opset: The ONNX operator set; torch's choice by default.
        tolerance: The largest error allowed, as a share of each output's largest value. The default is
            0.001, or 0.1 with int8 activations, where the last bit of a sum can change a rounding.
        progress: Whether to name each step on standard error.

    Raises:
        MNNError: Torch cannot export the model, or ONNX Runtime's results differ.
    """
    require("onnx", "onnx", "onnxruntime", "onnxscript")
    module, target = unwrapped(model), Path(path)
    if inputs is None and not isinstance(module, Model):
        raise TypeError(f"a {type(module).__name__} needs examples: export_onnx(module, path, (x,))")
    if target.is_dir() or not target.parent.is_dir():
        raise MNNError(f"{target}: expected the name of a file in a folder that exists")

    def say(text: str) -> None:
        if progress:
            print(text, file=sys.stderr, flush=True)

    with for_inference(module) as module, full_precision():
        if isinstance(module, Model) and (dynamic_shapes, input_names, output_names) == (None,) * 3:
            subject = from_import(module, inputs)
        else:
            examples = module.example_inputs() if isinstance(module, Model) and inputs is None else inputs
            subject = from_module(module, examples, dynamic_shapes, input_names, output_names)
        in_int8 = rounds_activations(module)
        allowed = (INT8_TOLERANCE if in_int8 else TOLERANCE) if tolerance is None else tolerance
        subject = subject._replace(free=subject.free if free_sizes else [])
        if free_batch is False or (free_batch is None and dynamic_shapes is not None):
            subject = subject._replace(batch=[])
        if free_batch and not subject.batch:
            raise ExportError("the model takes no batch: no input has a first axis that counts samples")

        def in_any_form(batch: list[tuple[int, int]]) -> OnnxReport:
            chosen = subject._replace(batch=batch)
            if in_int8:
                try:
                    return write(chosen, target, opset, allowed, say, quantized_ops(chosen.module))
                except ExportError as error:
                    say(f"Writing int8 layers as float arithmetic, because {error}")
            return write(chosen, target, opset, allowed, say, {})

        if subject.batch:
            try:
                return in_any_form(subject.batch)
            except ExportError as error:
                if free_batch:
                    raise
                say(f"Keeping the batch size fixed, because {error}")
        return in_any_form([])
