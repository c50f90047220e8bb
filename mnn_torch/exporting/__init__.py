"""Writing a model as an ONNX file that has been checked in ONNX Runtime."""

import contextlib
import copy
import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checking.metrics import relative_error, rounds_activations
from ..checking.precision import full_precision
from ..format.errors import MNNError, printable
from ..importer.batching import sample_inputs
from ..model.inputs import prepare
from ..model.module import Model
from ..support.extras import require
from .names import Dims, name_interface

Inputs = tuple[Tensor, ...]
Axis = tuple[int, int]
"""An input's position, and one of its axes."""

_TOLERANCE, _INT8_TOLERANCE = 1e-3, 0.1
_EXAMPLE_BATCH = 2
_RESIZINGS: tuple[Callable[[int, int], int], ...] = (
    lambda size, k: size * (2 - k % 2),
    lambda size, k: size + 1 + 2 * k,
    lambda size, k: size + 2 + 4 * (k % 2),
    lambda size, k: size + 32,
    lambda size, k: (size + 1) // 2,
    lambda size, k: size + size // 2 if size > 4 else size,
)
"""Other values for the ``k``-th free size: odd and even ones, since padding and strides tell them apart.

The last keeps equal sizes equal and channels as they are, for inputs that must fit each other.
"""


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
        lines += [f"  error {error:.1e} at {_listed(shapes)}" for shapes, error in self.errors.items()]
        return "\n".join(printable(line, 1000) for line in lines)


def export_onnx(
    model: Model,
    path: str | os.PathLike[str],
    inputs: Tensor | Sequence[Tensor] | None = None,
    *,
    free_batch: bool | None = None,
    free_sizes: bool = True,
    opset: int | None = None,
    tolerance: float | None = None,
    progress: bool = True,
) -> OnnxReport:
    """Write ``model`` as float32 ONNX with the names of its ``.mnn`` file, and check it in ONNX Runtime.

    Args:
        model: What :func:`mnn_torch.load` returned. It is copied, and stays as it is.
        path: The file to write. It is only replaced once every check has passed.
        inputs: Examples to trace and check with; ``model.example_inputs()`` by default.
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
    if not isinstance(model, Model):
        raise TypeError(f"expected a model from mnn_torch.load, got {type(model).__name__}")
    target = Path(path)
    if target.is_dir() or not target.parent.is_dir():
        raise MNNError(f"{target}: expected the name of a file in a folder that exists")

    def say(text: str) -> None:
        if progress:
            print(text, file=sys.stderr, flush=True)

    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]), full_precision():
        model = copy.deepcopy(model).to("cpu", torch.float32).eval().requires_grad_(False)
        example = model.example_inputs() if inputs is None else _as_examples(model, inputs)
        model(*example)
        if tolerance is None:
            tolerance = _INT8_TOLERANCE if rounds_activations(model) else _TOLERANCE
        free = _free_axes(model) if free_sizes else []
        batch = [] if free_batch is False else _batch_axes(model)
        if free_batch and not batch:
            raise ExportError("the model takes no batch: no input has a first axis that counts samples")

        def write(batch: list[Axis]) -> OnnxReport:
            return _write(model, target, example, batch, free, opset, tolerance, say)

        if batch:
            try:
                return write(batch)
            except ExportError as error:
                if free_batch:
                    raise
                say(f"Keeping the batch size fixed, because {error}")
        return write([])


def _free_axes(model: Model) -> list[Axis]:
    """The file's free dimensions. It stores a free first one as 1, which shows where 1 does not fit."""
    return [
        (i, axis)
        for i, spec in enumerate(model.input_specs)
        for axis, size in enumerate(spec.shape)
        if size < 0 or size != model._example_shapes[i][axis]
    ]


def _batch_axes(model: Model) -> list[Axis]:
    shapes = model._example_shapes
    return [(i, 0) for i in sample_inputs(shapes) if len(shapes[i]) > 1 or max(map(len, shapes)) == 1]


def _write(
    model: Model,
    target: Path,
    example: Inputs,
    batch: list[Axis],
    free: list[Axis],
    opset: int | None,
    tolerance: float,
    say: Callable[[str], None],
) -> OnnxReport:
    # A traced size of 1 is taken for a constant.
    traced = _resized(example, {(i, 0): _EXAMPLE_BATCH for i, _ in batch if len(example[i]) == 1})
    if batch:
        with _explained("the model takes no batch"):
            model(*traced)
    longer = _resized(traced, {(i, axis): 2 for i, axis in free if traced[i].shape[axis] == 1})
    if longer is not traced and _results(model, longer) is not None:
        traced = longer
    say(f"Tracing at {_listed([x.shape for x in traced])}")
    program = _trace(
        model, traced, [(i, axis) for i, axis in batch + free if traced[i].shape[axis] > 1], opset
    )
    interface = name_interface(program.model, model.input_specs, model.output_specs, batch)
    declared = list(interface[0].values())
    if any(isinstance(declared[i][0], int) for i, _ in batch):
        raise ExportError("torch could only trace it for one batch size")
    if frozen := [(i, axis) for i, axis in free if isinstance(declared[i][axis], int)]:
        say(f"The trace fixes (input, axis) {', '.join(map(str, frozen))}")
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
        written = Path(folder, target.name)
        program.save(written)
        errors = _check(model, written, _trials(example, traced, declared, batch), tolerance, say)
        for file in sorted(Path(folder).iterdir(), key=written.__eq__):  # Side files of weights go first.
            os.replace(file, target.with_name(file.name))
    return OnnxReport(target, *interface, errors)


def _trace(model: Model, inputs: Inputs, free: list[Axis], opset: int | None) -> Any:
    shapes = tuple({axis: torch.export.Dim.AUTO for j, axis in free if j == i} for i in range(len(inputs)))
    with _quiet(), _explained("torch cannot export it"):
        return torch.onnx.export(
            model,
            inputs,
            dynamo=True,
            dynamic_shapes=shapes if free else None,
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
    yield _resized(example, fixed)
    counting = {names[axis] for axis in batch}
    yield _resized(traced, {axis: _EXAMPLE_BATCH + 1 for axis, name in names.items() if name in counting})
    others = list(dict.fromkeys(name for name in names.values() if name not in counting))
    for resize in _RESIZINGS:
        sizes = {
            (i, axis): resize(traced[i].shape[axis], others.index(name))
            for (i, axis), name in names.items()
            if name in others
        }
        yield _resized(traced, sizes) if others else _resized(example, fixed)


def _check(
    model: Model, path: Path, trials: Iterator[Inputs], tolerance: float, say: Callable[[str], None]
) -> dict[tuple[tuple[int, ...], ...], float]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    with _explained("ONNX Runtime cannot open it"):
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names, errors = [spec.name for spec in model.output_specs], {}
    for inputs in trials:
        shapes, seed = tuple(tuple(x.shape) for x in inputs), torch.get_rng_state()
        if shapes in errors or (expected := _results(model, inputs)) is None:
            continue
        # Random draws cannot agree, so only the shapes of what depends on them are compared.
        again = expected if torch.equal(seed, torch.get_rng_state()) else _results(model, inputs)
        say(f"Checking in ONNX Runtime at {_listed(shapes)}")
        with _explained(f"ONNX Runtime fails at {_listed(shapes)}"):
            feed = {spec.name: x.numpy() for spec, x in zip(model.input_specs, inputs, strict=True)}
            actual = map(torch.as_tensor, session.run(names, feed))
        errors[shapes] = 0.0
        for name, x, y, z in zip(names, actual, expected, again or expected, strict=True):
            error = 0.0 if x.shape == y.shape and relative_error(z, y) else _error(x, y)
            if not error <= tolerance:
                found = f"the shape {list(x.shape)} for {list(y.shape)}"
                found = found if x.shape != y.shape else f"an error of {error:.2g}, over {tolerance:g},"
                raise ExportError(
                    f"ONNX Runtime gives {found} in output '{printable(name)}' at {_listed(shapes)}"
                    + ("; fixed sizes may work" if len(errors) > 1 else "")
                )
            errors[shapes] = max(errors[shapes], error)
    return errors


def _error(actual: Tensor, expected: Tensor) -> float:
    """For indices and masks, which a near tie can flip, the share that differ."""
    if expected.dtype == torch.int32 and actual.shape == expected.shape:
        return int((actual != expected).sum()) / max(expected.numel(), 1)
    return relative_error(actual, expected)


def _results(model: Model, inputs: Inputs) -> Inputs | None:
    """The model's outputs, or None if it does not take these sizes."""
    try:
        outputs = model(*inputs)
    except (RuntimeError, ValueError, IndexError):
        return None
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _resized(inputs: Inputs, sizes: dict[Axis, int]) -> Inputs:
    """The inputs cut or repeated to these sizes. Floats shrink at random, so that samples differ."""
    generator = torch.Generator().manual_seed(0)
    for (i, axis), size in sizes.items():
        if size != (x := inputs[i]).shape[axis]:
            x = x.index_select(axis, torch.arange(size, device="cpu") % x.shape[axis])
            if x.is_floating_point():
                x = x * torch.empty_like(x).uniform_(0.5, 1, generator=generator)
            inputs = (*inputs[:i], x, *inputs[i + 1 :])
    return inputs


def _as_examples(model: Model, inputs: Tensor | Sequence[Tensor]) -> Inputs:
    given = [inputs] if isinstance(inputs, Tensor) else inputs
    given = [x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in given]
    checked = prepare(model.input_specs, given, torch.float32)
    return tuple(x.detach().to("cpu", copy=True).contiguous() for x in checked)


def _listed(shapes: Sequence[Sequence[int]]) -> str:
    return ", ".join(str(list(shape)) for shape in shapes)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """Turn the many error types of the exporter and the runtime into one, with the first cause in a line."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ExportError(f"{what}: {printable(str(cause).strip().partition(chr(10))[0], 400)}") from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns and logs about its own insides, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
