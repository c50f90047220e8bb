"""Running a written file beside its module: as we import it, and in MNN if that is installed."""

import importlib.util
import math
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checking.trials import (
    INT8_TOLERANCE,
    TOLERANCE,
    Inputs,
    difference,
    listed,
    output_error,
)
from ...format.errors import MNNError, printable
from ...model.loading import load
from ...runtime import MNNProcess, jobs
from ..atomic import write_packed
from ..packing import Packed
from .trials import Trial

_INT8_AT_MOST = 0.5
_INT8_IN_MNN = 0.25  # A cosine of 0.97, which an unchanged file and its import reach.


class Mismatch(MNNError):
    """A file does not compute what its module does."""

    def __init__(self, message: str, trial: Trial | None = None) -> None:
        super().__init__(message)
        self.trial = trial


def check(
    packed: Packed, runs: Sequence[Trial], *, in_int8: bool = False, tolerance: float = TOLERANCE
) -> float:
    """Raise unless the file gives the results of each trial. Returns the import's error in the first."""
    net = packed.net
    inputs, outputs = [op.name for op in net.oplists[: len(runs[0].inputs)]], net.output_name
    with tempfile.TemporaryDirectory() as folder, MNNProcess() as process:
        write_packed(path := Path(folder, "model.mnn"), packed)
        try:
            with warnings.catch_warnings(action="ignore"):
                shapes = {name: x.shape for name, x in zip(inputs, runs[0].inputs, strict=True)}
                model = load(path, input_shapes=shapes, batching="graph")
        except MNNError as error:
            raise Mismatch(f"the file does not import: {str(error).removeprefix(f'{path}: ')}") from error

        def imported(given: Inputs) -> Sequence[Any]:
            narrow = [x.to(spec.dtype) for x, spec in zip(given, model.input_specs, strict=True)]
            return list(model.run(dict(zip(inputs, narrow, strict=True))).values())

        def in_runtime(given: Inputs) -> Sequence[Any]:
            arrays = {name: x.numpy() for name, x in zip(inputs, given, strict=True)}
            return list(process.call(jobs.run, str(path), arrays, outputs).values())

        measure, limit = _spread if in_int8 else output_error, tolerance
        errors = [_compare("the imported file", imported, run, outputs, measure, limit) for run in runs]
        for run in runs if importlib.util.find_spec("MNN") else ():
            _compare("MNN", in_runtime, run, outputs, measure, max(limit, _INT8_IN_MNN) if in_int8 else limit)
    return errors[0]


def int8_tolerance(module: Callable[..., Inputs], runs: Sequence[Trial]) -> float:
    """Twice what a few other roundings do to the module itself. The last bit of a float can cause those."""

    def nudged(x: Tensor) -> Tensor:
        if x.dtype == torch.uint8:
            return x ^ (torch.arange(x.numel()).view(x.shape) % 97 == 0)
        return x * 1.0001 if x.is_floating_point() else x.clone()

    moves = [
        _spread(y, expected, is_random)
        for run in runs
        for y, expected, is_random in zip(
            module(*map(nudged, run.inputs)), run.outputs, run.is_random, strict=True
        )
    ]
    return min(max([INT8_TOLERANCE, *(2 * move for move in moves if move < math.inf)]), _INT8_AT_MOST)


def _spread(actual: Tensor, expected: Tensor, is_random: bool) -> float:
    """The error over all elements, since roundings that cascade in int8 can move single ones far."""
    if actual.shape != expected.shape or not expected.is_floating_point():
        return output_error(actual, expected, is_random=True)
    return 0.0 if is_random else float((actual - expected).norm() / (expected.norm() or 1))


def _compare(
    who: str,
    compute: Callable[[Inputs], Sequence[Any]],
    trial: Trial,
    names: Sequence[str],
    measure: Callable[[Tensor, Tensor, bool], float],
    tolerance: float,
) -> float:
    where = f"at {listed([x.shape for x in trial.inputs])}"
    try:
        results = [torch.as_tensor(x) for x in compute(trial.inputs)]
    except (MNNError, RuntimeError, ValueError, IndexError) as error:
        raise Mismatch(f"{who} does not run {where}: {printable(str(error), 400)}", trial) from error
    errors = []
    for name, actual, expected, is_random in zip(names, results, trial.outputs, trial.is_random, strict=True):
        errors.append(measure(actual, expected, is_random))
        if not errors[-1] <= tolerance:
            found = difference(actual, expected, errors[-1], tolerance)
            raise Mismatch(f"{who} gives {found} in output '{printable(name)}' {where}", trial)
    return max(errors)
