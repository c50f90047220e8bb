"""Finding the layer at which a module and the real MNN runtime part."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..checking.precision import full_precision
from ..format.errors import printable
from ..format.files import Source
from ..model.batches import samples_of
from ..model.inputs import InputError, describe, prepare
from ..model.module import Model
from ..runtime import MNNProcess
from ..saving import unwrap
from ..support.extras import require
from .defects import known_defect
from .distance import Distance
from .recording import Watched
from .result import Comparison, LayerResult, OutputResult
from .sides import Measures, Sides

__all__ = ["Comparison", "LayerResult", "OutputResult", "compare"]

Array = Tensor | np.ndarray

_TOLERANCE = 1e-3
_INT8_COSINE = 0.99


def compare(
    model: nn.Module | Source,
    inputs: Array | Sequence[Array] | Mapping[str, Array] | None = None,
    *,
    against: Source | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Run a model in torch and in the real MNN runtime, and compare them layer by layer.

    Args:
        model: A path or bytes, or an imported model, which runs with its present weights, layers and device.
        inputs: A tensor or array, several in order, or a dict by name. By default, ``example_inputs()``.
        against: The file for MNN to run, such as a quantised or a saved copy. By default, the model's source.
        tolerance: The error allowed, as a share of a tensor's largest magnitude: 1e-3, or more for a model in
            half precision. A quantised tensor may also be one step off.

    Returns:
        Each layer's errors, with ``passed`` and ``first_divergence``. It prints as a table.

    Raises:
        MNNError: A file cannot be imported, or MNN refuses it or crashes on it.
    """
    require("mnn", "MNN")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be 0 or more, got {tolerance}")
    with torch.inference_mode(False), torch.no_grad(), full_precision():
        sides = Sides(unwrap(model) if isinstance(model, nn.Module) else model, against)
        module = sides.model
        samples = samples_of(module.batching, _tensors(module, inputs))
        with _evaluating(module), MNNProcess() as process:
            names = [spec.name for spec in module.input_specs]
            outputs = [module.run(dict(zip(names, sample, strict=True))) for sample in samples]
            sides.trace(samples[0])
            runs = [sides.measure(process, *pair) for pair in zip(samples, outputs, strict=True)]
    if len(samples) > 1:
        sides.notes.append(f"The graph takes one sample at a time; these are the worst of {len(samples)}.")
    if tolerance is None:
        tolerance = max(_TOLERANCE, 16 * torch.finfo(module._anchor.dtype).eps)
    layers, ends = _layers(sides, runs, tolerance), _outputs(sides, runs, tolerance)
    # A module may have been trained since it was loaded, so it does not go by its file's name alone.
    name = f"the module from {module.source.name}" if isinstance(model, nn.Module) else module.source.name
    return Comparison(name, sides.name, tolerance, layers, ends, tuple(dict.fromkeys(sides.notes)))


def _tensors(model: Model, inputs: Any) -> list[Tensor]:
    """The inputs in order, on the model's device and with floats in its dtype."""
    specs, anchor = model.input_specs, model._anchor
    if isinstance(inputs, Mapping):
        if inputs.keys() != {spec.name for spec in specs}:
            given = ", ".join(f"'{printable(str(name))}'" for name in inputs)
            raise InputError(f"expected the inputs {', '.join(map(describe, specs))}, got {given}")
        inputs = [inputs[spec.name] for spec in specs]
    elif not isinstance(inputs, list | tuple):
        inputs = model.example_inputs() if inputs is None else [inputs]
    items = (
        torch.from_numpy(np.array(x, order="C")) if isinstance(x, np.ndarray | np.generic) else x
        for x in inputs
    )
    moved = [
        x.detach().to(anchor.device, anchor.dtype if x.is_floating_point() else x.dtype)
        if isinstance(x, Tensor)
        else x
        for x in items
    ]
    return prepare(specs, moved, anchor.dtype)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _is_close(found: Distance, tensor: Watched, tolerance: float) -> bool:
    if tensor.value.dtype == torch.int32:
        return not found.error
    return found.error <= tolerance or found.largest <= 1.01 * tensor.rounding


def _layers(sides: Sides, runs: Sequence[Measures], tolerance: float) -> tuple[LayerResult, ...]:
    trace, layers = sides.ours, []
    tensors = defaultdict(list)
    for name, tensor in trace.watched.items():
        tensors[tensor.position].append(name)
    changed = {name.split(".")[0]: name for name in sides.changed.values()}
    for position, step in trace.steps.items():
        names = tensors[position]
        accumulated = [
            run.accumulated[name].error for run in runs for name in names if name in run.accumulated
        ]
        local = [
            (run.local[name], trace.watched[name]) for run in runs for name in names if name in run.local
        ]
        if not local and step.identifier not in changed:
            continue
        diverged = not all(_is_close(found, tensor, tolerance) for found, tensor in local)
        theirs = next((sides.theirs.watched[name] for name in names if name in sides.theirs.watched), None)
        cause = known_defect(sides.theirs.steps[theirs.position]) if diverged and theirs else None
        if step.identifier in changed:
            diverged, cause = True, f"'{changed[step.identifier]}' has changed since the model was loaded"
        error, damage = (max((getattr(x, key) for x, _ in local), default=0.0) for key in ("error", "noise"))
        errors = max(accumulated, default=0.0), error, damage
        layers.append(LayerResult(step.name, step.identifier, step.op.type.name, *errors, diverged, cause))
    return tuple(layers)


def _outputs(sides: Sides, runs: Sequence[Measures], tolerance: float) -> tuple[OutputResult, ...]:
    outputs = []
    for name in runs[0].outputs:
        error = max(run.outputs[name].error for run in runs)
        cosine = min(run.outputs[name].cosine for run in runs)
        # A difference of one step grows in the next int8 layers, so only the direction can be asked for.
        close = error <= tolerance or (sides.ours.is_quantised and cosine >= _INT8_COSINE)
        outputs.append(OutputResult(name, error, cosine, not close))
    return tuple(outputs)
