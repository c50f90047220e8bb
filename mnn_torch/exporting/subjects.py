"""What is exported: a module with its examples, its names and the axes that should stay free."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..checking.signature import Flattened
from ..checking.trials import Axis, Inputs
from ..graph.specs import TensorSpec
from ..importer.batching import sample_inputs
from ..model.inputs import prepare
from ..model.module import Model


class Subject(NamedTuple):
    module: nn.Module
    example: Inputs
    inputs: Sequence[TensorSpec]
    outputs: Sequence[str]
    batch: list[Axis]
    """The axes that count samples."""
    free: list[Axis]


def from_import(model: Model, inputs: Any) -> Subject:
    example = model.example_inputs() if inputs is None else _as_examples(model, inputs)
    flat = Flattened(model, example)
    flat(*example)
    names = [spec.name for spec in model.output_specs]
    return Subject(flat, example, model.input_specs, names, _batch_axes(model), _free_axes(model))


def from_module(
    module: nn.Module,
    inputs: Any,
    dynamic_shapes: Any,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> Subject:
    flat = Flattened(module, inputs, dynamic_shapes, input_names, output_names)
    pairs = zip(flat.input_names, flat.examples, strict=True)
    specs = [TensorSpec(name, tuple(x.shape), x.dtype, "NCHW") for name, x in pairs]
    batch = [(i, 0) for i, x in enumerate(flat.examples) if x.ndim > 1 and x.shape[:1] == specs[0].shape[:1]]
    free = [(i, axis) for i, axes in enumerate(flat.free) for axis in axes]
    return Subject(flat, flat.examples, specs, flat.output_names(), batch, free)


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


def _as_examples(model: Model, inputs: Tensor | Sequence[Tensor]) -> Inputs:
    given = [inputs] if isinstance(inputs, Tensor) else inputs
    given = [x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in given]
    checked = prepare(model.input_specs, given, torch.float32)
    return tuple(x.detach().to("cpu", copy=True).contiguous() for x in checked)
