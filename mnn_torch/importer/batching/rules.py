"""Which calls keep samples apart. Any not listed here is taken to mix them, which is safe but slower."""

import functools
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...graph.activations import is_activation
from ...graph.traits import Trait
from ...ops import elementwise, indexing, matrices, movement, normalization, ranking, reduction, selection
from ...ops.recurrent import Recurrence
from ...support import sizes
from .. import probe
from .evidence import SEQUENCE_LAYERS
from .steps import COUNT, Place, Step, Tensors

# If one of these works along an axis, that axis's size shows it.
_SHOWN_BY_SIZE = (nn.Linear, torch.movedim, reduction.moments, sizes.contiguous, sizes.own_copy)

# Functions that work along some axes, and the position of the argument that names those.
_AXES_ARGUMENT: dict[Any, int] = {
    **dict.fromkeys((torch.softmax, torch.flip, reduction.cumulative_sum, reduction.cumulative_product), 1),
    **dict.fromkeys((ranking.top_k, indexing.gather_elements), 2),
    **dict.fromkeys((indexing.scatter_elements, selection.reverse_sequence), 3),
}
_LAST_AXES: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys(
        (nn.LayerNorm, nn.RMSNorm, normalization.BiasedRMSNorm, normalization.standardize), (-1,)
    ),
    **dict.fromkeys((matrices.band_part, matrices.determinant), (-2, -1)),
}
_PAIR_ALL_OPERANDS = (indexing.gather_elements, indexing.scatter_elements, selection.reverse_sequence)
_ONLY_FILL = (movement.fill, movement.expand, torch.tile)
_MOST_INDICES = 2**18
_FAR = 2**16


def keeps_apart(step: Step) -> bool:
    """Whether a call whose result has grown with the axis treats each position on that axis alone."""
    callee, places = step.callee, [step.tensors.places[x] for x in step.sources]
    if not places:
        return callee in _ONLY_FILL or step.reshapes or step.has(Trait.RANDOM)
    if callee in (movement.fill, movement.assign, elementwise.reflow):
        return False
    if callee is Recurrence:
        return _recurs_apart(step)
    if step.reshapes or callee in _SHOWN_BY_SIZE or is_activation(callee):
        return True
    if callee in _AXES_ARGUMENT or callee in _LAST_AXES:
        return _works_across(step)
    if callee in SEQUENCE_LAYERS:
        return _is_batch_of_sequences(step)
    if step.has(Trait.SELECTS):
        return _selects_across(step)
    first = all(place.axis == 0 for place in places)
    return step.has(Trait.SHOWN_BY_SIZE) or (
        first and (step.has(Trait.BATCH_FIRST) or callee is nn.GroupNorm)
    )


def picks_own_rows(step: Step, place: Place) -> bool:
    """Whether a call that takes a counter, with its result at ``place``, is like ``x[arange(len(x)), 3]``."""
    tensors = step.tensors
    if step.callee is not indexing.gather or not place.run or step.args[0] in tensors.counters:
        return False
    source, own = step.place(0), step.place(1)
    if not (source and own and source.run) or source.axis != step.value(2) % step.value(0).ndim:
        return False
    if (indices := _evaluated(step.args[1], tensors)) is None:
        return False
    indices = indices.movedim(own.axis, -1)
    samples = torch.arange(indices.shape[-1], device="cpu") // place.run
    inside = (indices >= 0) & (indices < step.value(0).shape[source.axis])
    return bool((inside & (indices // source.run % COUNT == samples)).all())


def _evaluated(last: fx.Node, tensors: Tensors) -> Tensor | None:
    """The elements of a small tensor that is computed from sizes and constants alone."""

    @functools.cache
    def evaluate(node: fx.Node) -> Any:
        known = tensors.resolve(node)
        if node.op == "get_attr":
            return tensors.attributes[str(node.target)]
        if isinstance(known, int | float):
            return known
        if not callable(node.target) or not isinstance(known, Tensor) or known.numel() > _MOST_INDICES:
            raise LookupError(node.name)
        return node.target(*fx.map_arg(node.args, evaluate), **fx.map_arg(node.kwargs, evaluate))

    try:
        return evaluate(last)
    except (LookupError, RuntimeError, ValueError):
        return None


def _recurs_apart(step: Step) -> bool:
    """A ``Recurrence``'s gates hold the rows of all samples for each step in turn."""
    gates, steps, batch, *state = step.args
    tensors, place = step.tensors, step.place(0)
    if place is None or tensors.varies(steps) or not tensors.varies(batch):
        return False
    rows = batch.meta["example"]
    whole = all(tensors.places[x].run == rows for x in (gates, *state) if x in tensors.places)
    return whole and place.axis == 0 and tensors.values[batch] == COUNT * rows


def _works_across(step: Step) -> bool:
    """Whether a call that works along given axes has the samples on another."""
    if (place := step.place(0)) is None:
        return False
    axes = _LAST_AXES.get(step.callee) or step.value(_AXES_ARGUMENT[step.callee])
    rank = step.value(0).ndim
    if place.axis in [axis % rank for axis in (axes if isinstance(axes, list | tuple) else [axes])]:
        return False
    if step.callee in _PAIR_ALL_OPERANDS:  # They do not broadcast an operand that was made for one sample.
        operands = [x for x in step.node.all_input_nodes if isinstance(x.meta["example"], Tensor)]
        return operands == step.sources and not _varying_numbers(step)
    return not _varying_numbers(step)


def _is_batch_of_sequences(step: Step) -> bool:
    operand, batch, _ = SEQUENCE_LAYERS[step.callee]
    return batch is not None and (place := step.place(operand)) is not None and place.axis == batch


def _selects_across(step: Step) -> bool:
    """Whether a slice or a gather takes the same part of each sample, however many there are."""
    if step.callee is indexing.gather:
        return not (step.place(0) and step.tensors.varies(step.args[1]))
    if (place := step.place(0)) is None or step.callee is movement.slice_axes:
        return False
    if step.callee is indexing.gather_one:
        return not _varying_numbers(step)
    return not _reverses(step, place.axis) and _takes_all(step)


def _reverses(step: Step, axis: int) -> bool:
    if step.callee is not movement.index:
        return False
    key = step.value(1)
    return not all(isinstance(x, int | slice) for x in key) or any(x.step < 0 for x in key[axis : axis + 1])


def _takes_all(step: Step) -> bool:
    """Whether a slice still keeps every sample when there are very many, which ``x[:100]`` does not."""
    tensors = step.tensors

    @functools.cache
    def far(node: fx.Node) -> Any:
        value = tensors.resolve(node)
        if place := tensors.place(node):
            return probe.meta([n * _FAR if i == place.axis else n for i, n in enumerate(value.shape)])
        if isinstance(value, Tensor) or not tensors.varies(node):
            return value
        return node.meta["probe"](*fx.map_arg(node.args, far))

    if any(far(x) != tensors.values[x] * _FAR for x in _varying_numbers(step)):
        return False
    try:
        results = [
            step.node.meta["probe"](*args)
            for args in (tensors.resolve(step.args), fx.map_arg(step.args, far))
        ]
    except (RuntimeError, IndexError):
        return False
    near, distant = (y if isinstance(y, Tensor) else y[0] for y in results)
    return distant.numel() == near.numel() * _FAR


def _varying_numbers(step: Step) -> list[fx.Node]:
    """The arguments that are computed from the length of the axis."""
    values = step.tensors.values
    return [x for x in step.node.all_input_nodes if x in values and not isinstance(values[x], Tensor)]
