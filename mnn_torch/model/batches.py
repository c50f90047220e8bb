"""Running a model on inputs whose first axis is not the file's 1."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..graph.samples import Graph, Outputs, UnevenResults, loop_samples, map_samples, scan_samples
from ..importer.batching import BatchPlan
from ..support import tracing
from ..support.internals import in_transform, tree_map
from .agreement import same_results
from .inputs import InputError

_AS_IT_STANDS = 'load the model with batching="graph" to run the graph as it stands'
_MISFITS = (RuntimeError, ValueError, IndexError)
"""What torch and our operators raise for sizes that do not fit."""


def run_batch(graph: Graph, plan: BatchPlan, inputs: Sequence[Tensor]) -> Outputs:
    """Run ``graph`` in the way that ``plan`` gives for these inputs."""
    if (empty := _empty_inputs(plan, inputs)) is not None:
        return _without_samples(graph, inputs, empty, plan.sample_axes)
    enlarged, mode = choose(plan, inputs) if plan.candidates else ((), "graph")
    if not enlarged or mode == "graph":
        return graph(*inputs)
    if mode == "either" or (mode == "paired" and _has_partner(inputs, enlarged)):
        return _run_undecided(graph, plan, inputs, enlarged, mode)
    _check_counts(inputs, enlarged)
    if mode == "rewritten":
        return graph(*inputs)
    if mode == "undefined":
        raise InputError(
            "the sizes of this model's outputs depend on the data, so a batch has no joined result: "
            f"run one sample at a time (got {inputs[enlarged[0]].shape[0]}), or {_AS_IT_STANDS}"
        )
    if plan.forced or not _has_partner(inputs, enlarged) or not _has_values(inputs):
        return _per_sample(graph, inputs, enlarged, mode)
    # Another input may hold the batch on a later axis, as a recurrent state does.
    outputs = _unless_misfit(_per_sample, graph, inputs, enlarged, mode)
    return graph(*inputs) if outputs is None else outputs


def samples_of(plan: BatchPlan, inputs: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """The inputs of each run that the file's own graph needs for this batch."""
    if plan.modes and not plan.candidates:  # The module's graph may have been rewritten for every batch.
        plan = plan._replace(candidates=plan.modes[0][0])
    enlarged, mode = choose(plan, inputs)
    counts = {len(inputs[i]) for i in enlarged}
    if mode == "graph" or len(counts) != 1 or counts == {0}:
        return [inputs]
    if mode in ("paired", "either") and _has_partner(inputs, enlarged):
        return [inputs]
    return [[x[n : n + 1] if i in enlarged else x for i, x in enumerate(inputs)] for n in range(*counts)]


def runs_whole(plan: BatchPlan, inputs: Sequence[Tensor]) -> bool:
    """Whether one call of the module's graph is known to give the result for these inputs."""
    enlarged, mode = choose(plan, inputs)
    return (
        not enlarged
        or mode in ("graph", "rewritten")
        or (mode == "paired" and _has_partner(inputs, enlarged))
    )


def choose(plan: BatchPlan, inputs: Sequence[Tensor]) -> tuple[tuple[int, ...], str]:
    """The inputs that are enlarged, and the plan's mode for them."""
    enlarged = tuple([i for i in plan.candidates if _may_be_several(inputs[i].shape[0])])
    modes = [mode for key, mode in plan.modes if key == enlarged]
    return enlarged, modes[0] if modes else plan.otherwise


def _may_be_several(count: int) -> bool:
    # An exported graph outlives the conditions that it was traced under, so a free size counts as several.
    return not tracing.known(count == 1) if tracing.exporting() else bool(count != 1)


def _check_counts(inputs: Sequence[Tensor], enlarged: Sequence[int]) -> None:
    counts = [inputs[i].shape[0] for i in enlarged]
    if any(count != counts[0] for count in counts):
        raise InputError(
            f"the graph takes one sample at a time, so the inputs must hold equally many, got {counts}; "
            + _AS_IT_STANDS
        )


def _has_partner(inputs: Sequence[Tensor], enlarged: Sequence[int]) -> bool:
    """Whether an input that is not enlarged has an axis as long as the batch."""
    count = inputs[enlarged[0]].shape[0]
    others = [size for i, x in enumerate(inputs) if i not in enlarged for size in x.shape]
    return any([tracing.holds(size == count) for size in others])  # noqa: C419


def _has_values(inputs: Sequence[Tensor]) -> bool:
    """Whether this call may look at its results and take another way, which no trace would record."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or in_transform()
    return not traced and all(type(x) in (Tensor, nn.Parameter) and not x.is_meta for x in inputs)


def _per_sample(graph: Graph, inputs: Sequence[Tensor], enlarged: Sequence[int], mode: str) -> Outputs:
    _check_counts(inputs, enlarged)
    if tracing.known(inputs[enlarged[0]].shape[0] == 0):
        return _without_samples(graph, inputs, enlarged)
    if not tracing.is_static(inputs[enlarged[0]].shape[0]) and (tracing.exporting() or tracing.keeps_loops()):
        return scan_samples(graph, inputs, enlarged)
    if mode == "loop" or torch.jit.is_tracing():
        return loop_samples(graph, inputs, enlarged)
    if torch.compiler.is_compiling():
        return map_samples(graph, inputs, enlarged)
    # vmap fails at a branch on a sample's values. Any other error comes up again in the loop.
    outputs = _unless_misfit(map_samples, graph, inputs, enlarged)
    return loop_samples(graph, inputs, enlarged) if outputs is None else outputs


def _unless_misfit(function: Graph, *args: object) -> Outputs | None:
    try:
        return function(*args)
    except (torch.OutOfMemoryError, UnevenResults):
        raise
    except _MISFITS:
        return None


def _run_undecided(
    graph: Graph, plan: BatchPlan, inputs: Sequence[Tensor], enlarged: tuple[int, ...], mode: str
) -> Outputs:
    """Run a graph that does not show what its first axis is, if only one result is possible."""
    if not _has_values(inputs):
        if mode == "paired":
            return graph(*inputs)
        if torch.compiler.is_dynamo_compiling() and not (tracing.exporting() or tracing.keeps_loops()):
            return torch.compiler.disable(_run_undecided)(graph, plan, inputs, enlarged, mode)
        raise _ambiguous(plan, inputs, enlarged, "and a trace cannot compare the two results")
    whole = _unless_misfit(graph, *inputs)
    if whole is None:
        return _per_sample(graph, inputs, enlarged, mode)
    if mode == "paired":
        return whole
    try:
        with torch.no_grad():
            singles = _unless_misfit(_per_sample, graph, inputs, enlarged, mode)
        agree = singles is None or same_results(whole, singles, len(inputs[enlarged[0]]))
    except UnevenResults:
        agree = False
    if not agree:
        raise _ambiguous(plan, inputs, enlarged, "and the two results differ")
    return whole


def _ambiguous(plan: BatchPlan, inputs: Sequence[Tensor], enlarged: tuple[int, ...], why: str) -> InputError:
    layers = [layer for (key, _), layer in zip(plan.modes, plan.layers, strict=True) if key == enlarged]
    layer = next(filter(None, [*layers, *plan.layers]), "the graph")
    return InputError(
        f"the first axis of {list(inputs[enlarged[0]].shape)} may count samples, or be an axis such as time "
        f"that {layer} works along. The file does not say which, {why}. Load the model with "
        'batching="samples" for each sample\'s own result, or with batching="graph" to run it as MNN does'
    )


def _empty_inputs(plan: BatchPlan, inputs: Sequence[Tensor]) -> list[int] | None:
    """The inputs that are known to count samples, if they hold none."""
    usual, mode = plan.modes[0] if plan.modes else ((), "graph")
    empty = [i for i in usual if tracing.known(inputs[i].shape[0] == 0)]
    if not empty or mode in ("paired", "either") or (mode == "graph" and not plan.sample_axes):
        return None
    _check_counts(inputs, [i for i in usual if inputs[i].shape[0] != 1])
    return empty


def _without_samples(
    graph: Graph, inputs: Sequence[Tensor], empty: Sequence[int], axes: Sequence[int | None] = ()
) -> Outputs:
    """Few graphs can reshape an empty tensor, so run one stand-in sample and keep none of its result."""
    outputs = graph(
        *[torch.cat([x, x.new_ones(1, *x.shape[1:])]) if i in empty else x for i, x in enumerate(inputs)]
    )
    each = iter(axes or itertools.repeat(0))
    return tree_map(
        lambda y: y if (axis := next(each)) is None else torch.atleast_1d(y).narrow(axis, 0, 0), outputs
    )
