"""Choosing, for each set of inputs that may be enlarged, how to run the graph."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from torch import fx

from ...format.schema import Op
from ...graph.specs import Shape, TensorSpec
from .trace import Trace

Mode = Literal["graph", "rewritten", "vmap", "loop", "undefined"]
"""As the graph stands; with constants that follow the batch; per sample, in two ways; not at all."""

_MOST_INPUTS_TRIED = 8


class BatchPlan(NamedTuple):
    """How to run each kind of batch. With no ``candidates``, the graph always runs as it stands."""

    candidates: tuple[int, ...] = ()
    """The inputs whose first axis may count samples."""
    modes: tuple[tuple[tuple[int, ...], Mode], ...] = ()
    """By the set of candidates that are longer than 1."""
    otherwise: Mode = "graph"


def sample_inputs(shapes: Sequence[Shape]) -> tuple[int, ...]:
    """The inputs that a batch usually enlarges. Beside others, a single number is taken for a setting."""
    ones = tuple(i for i, shape in enumerate(shapes) if shape[:1] == (1,))
    return tuple(i for i in ones if len(shapes[i]) > 1) or ones


def plan_batches(
    graph: fx.Graph,
    attributes: dict[str, Any],
    ops: Sequence[Op],
    specs: Sequence[TensorSpec],
    shapes: Sequence[Shape],
    exact_outputs: bool,
) -> BatchPlan:
    """Trace the first axis through the graph, and rewrite constants that assume 1 where that is enough."""
    candidates = tuple(i for i, shape in enumerate(shapes) if shape[:1] == (1,))
    usual = sample_inputs(shapes)
    if not candidates:
        return BatchPlan()

    def trace(enlarged: tuple[int, ...], repair: bool) -> tuple[Trace, Mode]:
        # An image's first axis counts samples. Any other may be time, unless the graph shows otherwise.
        images = any(len(shapes[i]) >= 4 and specs[i].shape[0] == 1 for i in enlarged)
        result = Trace(graph, attributes, ops, enlarged, images, repair)
        if result.repairs and result.concatenates:
            return result, "rewritten"
        if not (result.assumes_one or (images and (result.mixes or result.interleaves))):
            return result, "graph"
        if result.reads_data:
            return result, "loop" if exact_outputs else "undefined"
        return result, "vmap"

    first, mode = trace(usual, repair=True)
    if mode == "graph" and (usual == candidates or not first.mixes):
        return BatchPlan()
    if mode == "rewritten":
        first.apply_repairs()
        if len(candidates) == 1:
            return BatchPlan(modes=((usual, mode),))
        return BatchPlan(candidates, ((usual, mode),), "vmap")
    others = [
        (enlarged, trace(enlarged, repair=False)[1]) for enlarged in _sets(candidates) if enlarged != usual
    ]
    return BatchPlan(candidates, ((usual, mode), *others), mode)


def _sets(candidates: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    sizes = range(1, len(candidates) + 1) if len(candidates) <= 3 else (1,)
    sets = itertools.chain.from_iterable(itertools.combinations(candidates, size) for size in sizes)
    return itertools.islice(sets, _MOST_INPUTS_TRIED)
