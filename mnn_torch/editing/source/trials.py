"""Running the model on made-up inputs, to check its source and to see how it takes a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...checking.metrics import relative_error, rounds_activations
from ...checking.precision import full_precision
from ...format.errors import MNNError, printable
from ...model.module import Model
from ...ops.control import While
from ...support import sizes
from ...support.internals import tree_leaves

_SAMPLES = 3


def check_results(model: Model, net: nn.Module) -> None:
    """Raise unless the two agree on the example inputs, where the model runs on those."""
    inputs = model.example_inputs()
    if not _is_bounded(model) or (expected := _attempt(model.run_graph, inputs)) is None:
        return
    actual = _run(net.to(model._anchor).train(model.training), inputs)
    allowed = 0.1 if rounds_activations(model) else max(1e-3, 8 * torch.finfo(model._anchor.dtype).eps)
    for spec, x, y in zip(model.output_specs, actual, expected, strict=False):
        if y.is_floating_point() and (error := relative_error(x, y)) > allowed:
            raise MNNError(f"the source would be {error:.2g} away from the model in '{printable(spec.name)}'")


def tried_mode(model: Model, enlarged: Sequence[int]) -> str:
    """For a model that tries both readings of a batch on each call: the one that it takes, or "either"."""
    inputs = list(model.example_inputs())
    if not _is_bounded(model) or not all(inputs[i].is_floating_point() for i in enlarged):
        return "either"
    generator = torch.Generator().manual_seed(0)
    for i in enlarged:
        shape = _SAMPLES, *inputs[i].shape[1:]
        inputs[i] = torch.randn(shape, generator=generator, device="cpu").to(inputs[i])
    if _attempt(model, inputs) is None:
        return "either"
    return "loop" if _attempt(model.run_graph, inputs) is None else "graph"


def _is_bounded(model: Model) -> bool:
    """Whether made-up data cannot set a size or a number of steps."""
    graphs = [part.graph for part in model.modules() if isinstance(part, fx.GraphModule)]
    reads_sizes = any(node.target in (sizes.to_numbers, "tolist") for graph in graphs for node in graph.nodes)
    return not reads_sizes and not any(isinstance(part, While) for part in model.modules())


def _attempt(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor] | None:
    try:
        return _run(function, inputs)
    except (RuntimeError, ValueError, IndexError):
        return None


def _run(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    torch.default_generator.manual_seed(0)  # For dropout.
    with full_precision():
        return tree_leaves(function(*inputs))
