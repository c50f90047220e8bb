"""Running a model on inputs whose first axis is longer than the file's 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..graph.samples import Graph, Outputs, loop_samples, map_samples, scan_samples
from ..importer.batching import BatchPlan
from ..support import tracing
from .inputs import InputError

_AS_IT_STANDS = 'load the model with batching="graph" to run the graph as it stands'


def run_batch(graph: Graph, plan: BatchPlan, inputs: Sequence[Tensor]) -> Outputs:
    """Run ``graph`` in the way that ``plan`` gives for these inputs."""
    enlarged, mode = _choose(plan, inputs)
    if not enlarged or mode == "graph":
        return graph(*inputs)
    counts = [inputs[i].shape[0] for i in enlarged]
    if any(count != counts[0] for count in counts):
        raise InputError(
            f"the graph takes one sample at a time, so the inputs must hold equally many, got {counts}; "
            + _AS_IT_STANDS
        )
    if mode == "undefined":
        raise InputError(
            "the sizes of this model's outputs depend on the data, so a batch has no joined result: "
            f"run one sample at a time (got {counts[0]}), or {_AS_IT_STANDS}"
        )
    if mode == "rewritten":
        return graph(*inputs)
    if not tracing.is_static(counts[0]) and (tracing.exporting() or tracing.keeps_loops()):
        return scan_samples(graph, inputs, enlarged)
    if mode == "vmap":
        try:
            return map_samples(graph, inputs, enlarged)
        except RuntimeError as error:
            # A branch on a sample's values, or an op without a batching rule.
            if torch.compiler.is_compiling() or not ("vmap" in str(error) or "storage" in str(error)):
                raise
    return loop_samples(graph, inputs, enlarged)


def samples_of(plan: BatchPlan, inputs: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """The inputs of each run that the file's own graph needs for this batch."""
    if plan.modes and not plan.candidates:  # The module's graph was rewritten for every batch.
        plan = plan._replace(candidates=plan.modes[0][0])
    enlarged, mode = _choose(plan, inputs)
    counts = {len(inputs[i]) for i in enlarged}
    if mode == "graph" or len(counts) != 1 or counts == {0}:
        return [inputs]
    return [[x[n : n + 1] if i in enlarged else x for i, x in enumerate(inputs)] for n in range(*counts)]


def _choose(plan: BatchPlan, inputs: Sequence[Tensor]) -> tuple[tuple[int, ...], str]:
    enlarged = tuple([i for i in plan.candidates if _may_be_several(inputs[i].shape[0])])
    modes = [mode for key, mode in plan.modes if key == enlarged]
    return enlarged, modes[0] if modes else plan.otherwise


def _may_be_several(count: int) -> bool:
    # An exported graph outlives the conditions that it was traced under, so a free size counts as several.
    return not tracing.known(count == 1) if tracing.exporting() else count != 1
