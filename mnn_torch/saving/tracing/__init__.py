"""Saving any module, by tracing it with ``torch.export`` and writing an op for each of its own."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ... import ops
from ...checking.metrics import rounds_activations
from ...checking.precision import full_precision
from ...checking.signature import Flattened, for_inference
from ...checking.trials import TOLERANCE
from ...format.errors import MNNError
from ...model.module import Model
from ...support.substitutes import substituting
from ..packing import Packed, pack
from ..report import SavedWeight, SaveReport
from ..storage import Storages
from .capture import capture
from .check import Mismatch, check, int8_tolerance
from .conditions import described, input_sizes, is_met
from .imports import copyable, imported_models
from .registry import SUBSTITUTES
from .trials import trials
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
            if models:  # Their files may use a form that MNN gets wrong.
                with contextlib.suppress(MNNError):
                    return _write(flat, name, {}, weights, side_file)
            raise


def _write(
    flat: Flattened, name: str, copied: Mapping[str, Model], weights: Storages, side_file: bool | None
) -> tuple[Packed, SaveReport]:
    outputs = flat.output_names()
    captured = capture(flat, copied)
    conditions = [condition for condition, matters in captured.assumptions.items() if matters]
    in_int8 = rounds_activations(flat)
    while True:
        packed = pack(write_net(flat, captured, outputs, conditions)[0], side_file)
        # A level that is rounded the other way would swamp the tolerance.
        with substituting({ops.image_process: SUBSTITUTES[ops.image_process]}):
            runs = trials(flat, captured.program, conditions)
            tolerance = int8_tolerance(flat, runs) if in_int8 else TOLERANCE
        try:
            check(packed, runs, in_int8=in_int8, tolerance=tolerance)
            break
        except Mismatch as mismatch:
            sizes = mismatch.trial and mismatch.trial.sizes
            if not sizes or not (broken := [x for x in captured.assumptions if not is_met(x, sizes)]):
                raise
            conditions += broken
    rounded: list[SavedWeight] = []
    error = 0.0
    if weights is not None:
        # Only an exact file can be told from a wrong one, so the rounded one is written second.
        net, rounded = write_net(flat, captured, outputs, conditions, weights)
        packed = pack(net, side_file)
        error = check(packed, runs[:1], tolerance=sys.float_info.max)
    free = input_sizes(captured.program, len(flat.examples))
    limits = tuple(described(condition, free, flat.input_names) for condition in conditions)
    return packed, SaveReport(name, packed.size, tuple(rounded), error, conditions=limits)
