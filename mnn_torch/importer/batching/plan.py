"""Choosing, for each set of inputs that may be enlarged, how to run the graph."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ...graph.specs import Shape, TensorSpec
from .readings import Mode, Reader, Reading

Batching = Literal["auto", "samples", "graph"]

_MOST_INPUTS_TRIED = 8


class BatchPlan(NamedTuple):
    """How to run each kind of batch. With no ``candidates``, the graph always runs as it stands."""

    candidates: tuple[int, ...] = ()
    """The inputs whose first axis may count samples."""
    modes: tuple[tuple[tuple[int, ...], Mode], ...] = ()
    """By the set of candidates that are longer than 1. The usual set comes first."""
    otherwise: Mode = "graph"
    layers: tuple[str, ...] = ()
    """For each of ``modes``, the layer at which the two readings part."""
    sample_axes: tuple[int | None, ...] = ()
    """Where each output has the samples, if the usual batch runs as the graph stands and keeps them apart."""
    forced: bool = False
    """Whether the user asked for samples, so that the graph as it stands is never an answer."""


def sample_inputs(shapes: Sequence[Shape]) -> tuple[int, ...]:
    """The inputs that a batch usually enlarges. Beside others, a single number is taken for a setting."""
    ones = tuple(i for i, shape in enumerate(shapes) if shape[:1] == (1,))
    return tuple(i for i in ones if len(shapes[i]) > 1) or ones


def plan_batches(
    reader: Reader, specs: Sequence[TensorSpec], shapes: Sequence[Shape], batching: Batching
) -> BatchPlan:
    """Read the first axis of each input that was probed at 1, and rewrite the graph where that is enough."""
    forced = batching == "samples"
    candidates = tuple(i for i, shape in enumerate(shapes) if shape[:1] == (1,))
    free = tuple(i for i, spec in enumerate(specs) if spec.shape[:1] in ((1,), (-1,)))
    if forced and not set(free) <= set(candidates):  # The probe found no sizes that fit a single sample.
        mode = reader.one_by_one(free)
        return BatchPlan(free, ((free, mode),), mode, forced=True)
    if batching == "graph" or not candidates:
        return BatchPlan()

    def read(enlarged: tuple[int, ...]) -> Reading:
        if forced:
            return reader.as_samples(enlarged)
        return reader.as_shown(enlarged, [specs[i] for i in enlarged])

    usual = sample_inputs(shapes)
    readings = {enlarged: read(enlarged) for enlarged in dict.fromkeys([usual, *_sets(candidates)])}
    modes = _settle_rewrites(reader, readings)
    first = readings[usual]
    otherwise: Mode = reader.one_by_one(candidates) if first.counts_samples else "either"
    if len(modes) == 2 ** len(candidates) - 1 and set(modes.values()) <= {"graph", "rewritten"}:
        candidates, otherwise = (), "graph"
    layers = tuple(reading.layer for reading in readings.values())
    return BatchPlan(candidates, tuple(modes.items()), otherwise, layers, first.sample_axes, forced)


def _settle_rewrites(reader: Reader, readings: dict[tuple[int, ...], Reading]) -> dict[tuple[int, ...], Mode]:
    """There is one graph, so only the usual batch may rewrite it, and only if no other needs it as it is."""
    usual, first = next(iter(readings.items()))
    affected = [enlarged for enlarged in readings if usual[0] in enlarged and enlarged != usual]
    rewrites = first.mode == "rewritten" and all(readings[enlarged].counts_samples for enlarged in affected)
    if rewrites:
        first.rewrite()
    modes: dict[tuple[int, ...], Mode] = {}
    for enlarged, reading in readings.items():
        unwritten = reading.mode == "rewritten" and not (rewrites and enlarged == usual)
        outdated = rewrites and enlarged in affected
        modes[enlarged] = reader.one_by_one(enlarged) if unwritten or outdated else reading.mode
    return modes


def _sets(candidates: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    sizes = range(1, len(candidates) + 1) if len(candidates) <= 3 else (1,)
    sets = itertools.chain.from_iterable(itertools.combinations(candidates, size) for size in sizes)
    return itertools.islice(sets, _MOST_INPUTS_TRIED)
