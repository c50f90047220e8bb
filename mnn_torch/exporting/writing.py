"""Running torch's exporter, and checking its file in ONNX Runtime."""

import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checking.exports import explained, quiet
from ..checking.trials import (
    RESIZINGS,
    Axis,
    Inputs,
    difference,
    expected_results,
    listed,
    output_error,
    resized,
    runs,
)
from ..format.errors import MNNError, printable
from ..support.substitutes import Substitutes, substituting
from .names import Dims, name_interface
from .subjects import Subject

_EXAMPLE_BATCH = 2


class ExportError(MNNError):
    """A model has no ONNX form, or ONNX Runtime computes something else from it."""


@dataclass(frozen=True)
class OnnxReport:
    """What :func:`export_onnx` wrote. A free dimension appears in ``inputs`` and ``outputs`` by its name."""

    path: Path
    inputs: dict[str, Dims]
    outputs: dict[str, Dims]
    errors: dict[tuple[tuple[int, ...], ...], float]
    """By the inputs' shapes, the largest difference in ONNX Runtime as a share of the largest value."""

    def __str__(self) -> str:
        lines = [f"Wrote {self.path}"]
        for side, interface in (("input", self.inputs), ("output", self.outputs)):
            lines += [f"  {side} '{name}' [{', '.join(map(str, dims))}]" for name, dims in interface.items()]
        lines += [f"  error {error:.1e} at {listed(shapes)}" for shapes, error in self.errors.items()]
        return "\n".join(printable(line, 1000) for line in lines)


def write(
    subject: Subject,
    target: Path,
    opset: int | None,
    tolerance: float,
    say: Callable[[str], None],
    substitutes: Substitutes,
) -> OnnxReport:
    """Trace and check, and only then replace ``target``."""
    model, example, inputs, outputs, batch, free = subject
    # A traced size of 1 is taken for a constant.
    traced = resized(example, {(i, 0): _EXAMPLE_BATCH for i, _ in batch if len(example[i]) == 1})
    if batch:
        with explained(ExportError, "the model takes no batch"):
            model(*traced)
    longer = resized(traced, {(i, axis): 2 for i, axis in free if traced[i].shape[axis] == 1})
    if longer is not traced and runs(model, longer) is not None:
        traced = longer
    say(f"Tracing at {listed([x.shape for x in traced])}")
    program = _trace(
        model,
        traced,
        [(i, axis) for i, axis in batch + free if traced[i].shape[axis] > 1],
        opset,
        substitutes,
    )
    interface = name_interface(program.model, inputs, outputs, batch)
    declared = list(interface[0].values())
    if any(isinstance(declared[i][0], int) for i, _ in batch):
        raise ExportError("torch could only trace it for one batch size")
    if frozen := [(i, axis) for i, axis in free if isinstance(declared[i][axis], int)]:
        say(f"The trace fixes (input, axis) {', '.join(map(str, frozen))}")
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
        written = Path(folder, target.name)
        program.save(written)
        errors = _check(subject, written, _trials(example, traced, declared, batch), tolerance, say)
        for file in sorted(Path(folder).iterdir(), key=written.__eq__):  # Side files of weights go first.
            os.replace(file, target.with_name(file.name))
    return OnnxReport(target, *interface, errors)


def _trace(
    model: nn.Module, inputs: Inputs, free: list[Axis], opset: int | None, substitutes: Substitutes
) -> Any:
    shapes = tuple({axis: torch.export.Dim.AUTO for j, axis in free if j == i} for i in range(len(inputs)))
    with quiet(), substituting(substitutes), explained(ExportError, "torch cannot export it"):
        return torch.onnx.export(
            model,
            inputs,
            dynamo=True,
            dynamic_shapes=(shapes,) if free else None,
            opset_version=opset,
            verbose=False,
        )


def _trials(example: Inputs, traced: Inputs, declared: list[Dims], batch: list[Axis]) -> Iterator[Inputs]:
    """Inputs that the ONNX model says it takes. Axes with one name keep one size."""
    names = {
        (i, axis): d for i, dims in enumerate(declared) for axis, d in enumerate(dims) if isinstance(d, str)
    }
    fixed = {
        (i, axis): d for i, dims in enumerate(declared) for axis, d in enumerate(dims) if isinstance(d, int)
    }
    yield resized(example, fixed)
    counting = {names[axis] for axis in batch}
    yield resized(traced, {axis: _EXAMPLE_BATCH + 1 for axis, name in names.items() if name in counting})
    others = list(dict.fromkeys(name for name in names.values() if name not in counting))
    for resize in RESIZINGS:
        sizes = {
            (i, axis): resize(traced[i].shape[axis], others.index(name))
            for (i, axis), name in names.items()
            if name in others
        }
        yield resized(traced, sizes) if others else resized(example, fixed)


def _check(
    subject: Subject, path: Path, trials: Iterator[Inputs], tolerance: float, say: Callable[[str], None]
) -> dict[tuple[tuple[int, ...], ...], float]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    with explained(ExportError, "ONNX Runtime cannot open it"):
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    errors: dict[tuple[tuple[int, ...], ...], float] = {}
    for inputs in trials:
        shapes = tuple(tuple(x.shape) for x in inputs)
        if shapes in errors or (results := expected_results(subject.module, inputs)) is None:
            continue
        say(f"Checking in ONNX Runtime at {listed(shapes)}")
        with explained(ExportError, f"ONNX Runtime fails at {listed(shapes)}"):
            feed = {spec.name: x.numpy() for spec, x in zip(subject.inputs, inputs, strict=True)}
            actual = map(torch.as_tensor, session.run(list(subject.outputs), feed))
        errors[shapes] = 0.0
        for name, x, y, is_random in zip(subject.outputs, actual, *results, strict=True):
            if not (error := output_error(x, y, is_random)) <= tolerance:
                raise ExportError(
                    f"ONNX Runtime gives {difference(x, y, error, tolerance)} in output '{printable(name)}' "
                    f"at {listed(shapes)}" + ("; fixed sizes may work" if len(errors) > 1 else "")
                )
            errors[shapes] = max(errors[shapes], error)
    return errors
