"""Saving any module, by tracing it with ``torch.export`` and writing an op for each of its own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ...checking.metrics import rounds_activations
from ...checking.precision import full_precision
from ...checking.signature import Flattened, for_inference
from ...checking.trials import INT8_TOLERANCE, TOLERANCE
from ...model.module import Model
from ..packing import Packed, pack
from ..report import SaveReport
from ..storage import Storages
from .capture import capture
from .check import Mismatch, check, trials
from .imports import copyable, copying, imported_models
from .registry import SUBSTITUTES
from .writing import write_net


def trace(
    module: nn.Module,
    name: str,
    inputs: Any,
    dynamic_shapes: Any,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    weights: Storages,
    side_file: bool | None,
) -> tuple[Packed, SaveReport]:
    """The checked bytes of a file that computes what the module does in eval mode, and the report on them."""
    with for_inference(module) as module, full_precision():
        flat = Flattened(module, inputs, dynamic_shapes, input_names, output_names)
        if side_file is None and any(model.source.external for model in imported_models(module).values()):
            side_file = True
        models = copyable(module)
        try:
            return _write(flat, name, models, weights, side_file)
        except Mismatch:
            if not models:
                raise
        # Their files may use a form that MNN gets wrong.
        return _write(flat, name, {}, weights, side_file)


def _write(
    flat: Flattened, name: str, copied: Mapping[str, Model], weights: Storages, side_file: bool | None
) -> tuple[Packed, SaveReport]:
    outputs = flat.output_names()
    with copying(copied):
        captured = capture(flat, SUBSTITUTES)
    packed = pack(write_net(flat, captured, outputs)[0], side_file)
    runs = trials(flat, captured.program)
    check(packed, runs, INT8_TOLERANCE if rounds_activations(flat) else TOLERANCE)
    if weights is None:
        return packed, SaveReport(name, packed.size, (), 0.0)
    # Only an exact file can be told from a wrong one, so the rounded one is written second.
    net, rounded = write_net(flat, captured, outputs, weights)
    packed = pack(net, side_file)
    return packed, SaveReport(name, packed.size, tuple(rounded), check(packed, runs[:1], math.inf))
