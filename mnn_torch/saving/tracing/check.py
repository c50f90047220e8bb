"""Running a written file beside its module: as we import it, and in MNN if that is installed."""

import importlib.util
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram

from ...checking.signature import Flattened
from ...checking.trials import (
    RESIZINGS,
    Inputs,
    difference,
    expected_results,
    listed,
    output_error,
    resized,
    varied,
)
from ...format.errors import MNNError, printable
from ...model.loading import load
from ...runtime import MNNProcess, jobs
from ..atomic import write_packed
from ..packing import Packed
from .sizes import as_size

_OTHER_SIZES = 3


class Mismatch(MNNError):
    """A file does not compute what its module does."""


class Trial(NamedTuple):
    inputs: Inputs
    outputs: Inputs
    is_random: list[bool]


def trials(module: Flattened, program: ExportedProgram) -> list[Trial]:
    """The module's results on the examples, on other values, and at other sizes where those are free."""
    found: dict[Any, Trial] = {}
    others = varied(module.examples)
    for key, inputs in (("given", module.examples), ("varied", others), *_at_other_sizes(others, program)):
        if (
            key not in found
            and len(found) < 2 + _OTHER_SIZES
            and (results := expected_results(module, inputs))
        ):
            found[key] = Trial(inputs, *results)
    return list(found.values())


def _at_other_sizes(inputs: Inputs, program: ExportedProgram) -> Iterator[tuple[Any, Inputs]]:
    traced = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")][-len(inputs) :]
    sizes = {(i, axis): as_size(n) for i, x in enumerate(traced) for axis, n in enumerate(x.shape)}
    free = {key: size for key, size in sizes.items() if isinstance(size, sympy.Basic)}
    axes = {symbol: axis for (_, axis), size in reversed(free.items()) for symbol in size.free_symbols}
    hints = {symbol: int(traced[0].fake_mode.shape_env.size_hint(symbol)) for symbol in axes}
    # An odd size, then an even one. The last is the smallest first axis, which tracing passes over.
    smallest = {symbol: 1 if axis == 0 else hints[symbol] for symbol, axis in axes.items()}
    choices = [{symbol: resize(hints[symbol], axes[symbol] % 2) for symbol in axes} for resize in RESIZINGS]
    doubled = {symbol: 2 * hint for symbol, hint in hints.items()}
    for values in (choices[1], smallest, doubled, choices[0], *choices[2:]) if free else ():
        for symbol, value in values.items():
            if (bounds := program.range_constraints.get(symbol)) is not None:
                values[symbol] = int(min(max(value, bounds.lower if bounds.lower > 2 else 1), bounds.upper))
        other = resized(inputs, {key: int(size.subs(values)) for key, size in free.items()})
        if any(x.shape != y.shape for x, y in zip(other, inputs, strict=True)):
            yield tuple(x.shape for x in other), other


def check(packed: Packed, runs: Sequence[Trial], tolerance: float, in_mnn: bool = True) -> float:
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

        errors = [_compare("the imported file", imported, run, outputs, tolerance) for run in runs]
        for run in runs if in_mnn and importlib.util.find_spec("MNN") else ():
            _compare("MNN", in_runtime, run, outputs, tolerance)
    return errors[0]


def _compare(
    who: str, compute: Callable[[Inputs], Sequence[Any]], trial: Trial, names: Sequence[str], tolerance: float
) -> float:
    where = f"at {listed([x.shape for x in trial.inputs])}"
    try:
        results = [torch.as_tensor(x) for x in compute(trial.inputs)]
    except (MNNError, RuntimeError, ValueError, IndexError) as error:
        raise Mismatch(f"{who} does not run {where}: {printable(str(error), 400)}") from error
    errors = []
    for name, actual, expected, is_random in zip(names, results, trial.outputs, trial.is_random, strict=True):
        errors.append(output_error(actual, expected, is_random))
        if not errors[-1] <= tolerance:
            found = difference(actual, expected, errors[-1], tolerance)
            raise Mismatch(f"{who} gives {found} in output '{printable(name)}' {where}")
    return max(errors)
