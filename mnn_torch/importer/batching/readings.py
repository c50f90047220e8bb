"""Telling, for one set of enlarged inputs, whether their first axis counts samples."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor, fx

from ...format.errors import printable
from ...format.schema import Op
from ...graph.specs import TensorSpec
from ...graph.traits import Trait
from ...ops import matrices, movement
from ...support import sizes
from ..registry import kind_name
from ..walk import layer_name
from .evidence import Evidence, evidence_of
from .repairs import Repairs
from .steps import Step
from .trace import AxisTrace

Mode = Literal["graph", "rewritten", "vmap", "loop", "undefined", "paired", "either"]
"""How a batch runs:

- graph, rewritten: in one call, of the graph as it stands or with constants that follow the batch.
- vmap, loop: per sample. undefined: not at all, since the outputs' lengths depend on the data.
- paired: as it stands if another input has an axis of the same length, and else per sample.
- either: both ways, with an error if both work and their results differ.
"""


class Reading(NamedTuple):
    mode: Mode
    counts_samples: bool = False
    """Whether the axis is known to count samples, or it makes no difference."""
    layer: str = ""
    """Where the two readings part."""
    sample_axes: tuple[int | None, ...] = ()
    rewrite: Callable[[], None] = lambda: None
    """Makes the edits that the mode "rewritten" counts on."""


class Reader(NamedTuple):
    """Reads the first axis of a finished graph, whose nodes came from ``ops``."""

    graph: fx.Graph
    attributes: dict[str, Any]
    ops: Sequence[Op]
    tensor_names: Sequence[str]
    exact_outputs: bool
    """False if the outputs' sizes may depend on data."""

    def as_samples(self, enlarged: Sequence[int]) -> Reading:
        """The quickest way to the single results, joined on axis 0."""
        trace, repairs, _ = self._repaired(enlarged)
        return self._joined(trace, repairs) or Reading(self.one_by_one(enlarged), counts_samples=True)

    def as_shown(self, enlarged: Sequence[int], specs: Sequence[TensorSpec]) -> Reading:
        """The reading that the graph gives evidence for, given the specs of the enlarged inputs."""
        if any(map(_is_image, specs)):
            return self._shown_as_samples(enlarged)
        trace, sequence = self._trace(enlarged), None
        for step in trace:
            evidence = evidence_of(step)
            if evidence is Evidence.SAMPLES:
                return self._undecided(sequence) if sequence else self._shown_as_samples(enlarged)
            sequence = sequence or (step if evidence else None)
        if trace.failure and _fails_at_any_length(trace, trace.failure):
            return self._shown_as_samples(enlarged, only_reading=True)
        if sequence or (trace.keeps_apart and not any(map(trace.tensors.place, trace.outputs))):
            return Reading("graph")
        if _is_orderly(trace) and any(map(trace.tensors.is_joined, trace.outputs)):
            return _as_it_stands(trace)
        if trace.failure and _meets_other_input(trace, trace.failure):
            return Reading("paired", layer=self._describe(trace.failure))
        # Samples that a constant 1 merges never reach a layer's batch, so look again with it repaired. That
        # could also make samples of steps, unless the graph fails on those or the input has its own length.
        if (trace.failure or any(-1 in spec.shape[1:] for spec in specs)) and (
            Evidence.SAMPLES in map(evidence_of, Repairs().along(self._trace(enlarged)))
        ):
            return self._shown_as_samples(enlarged)
        return self._undecided(trace.mixing or trace.failure or _displacing(trace))

    def one_by_one(self, enlarged: Sequence[int]) -> Mode:
        """How to run the graph per sample."""
        holding = set(self._trace(enlarged).inputs)
        for node in self.graph.nodes:
            if node.op != "call_method" and not holding.isdisjoint(node.all_input_nodes):
                if node.meta.get("dynamic") or node.target is sizes.to_numbers:
                    return "loop" if self.exact_outputs else "undefined"
                holding.add(node)
        return "vmap"

    def _shown_as_samples(self, enlarged: Sequence[int], only_reading: bool = False) -> Reading:
        trace, repairs, sequence = self._repaired(enlarged)
        if sequence and not (
            repairs or only_reading
        ):  # Frames that go through a convolution and then an LSTM.
            return self._undecided(sequence)
        if not repairs and _is_orderly(trace):
            return _as_it_stands(trace)
        return self._joined(trace, repairs) or Reading(self.one_by_one(enlarged), counts_samples=True)

    def _repaired(self, enlarged: Sequence[int]) -> tuple[AxisTrace, Repairs, Step | None]:
        """A finished trace of samples, and the first call that takes them for a sequence all the same."""
        trace, repairs, sequence = self._trace(enlarged), Repairs(), None
        for step in repairs.along(trace):
            if not sequence and evidence_of(step) is Evidence.SEQUENCE:
                sequence = step
        return trace, repairs, sequence

    def _joined(self, trace: AxisTrace, repairs: Repairs) -> Reading | None:
        if not (trace.keeps_apart and all(map(trace.tensors.is_joined, trace.outputs))):
            return None
        if not repairs:
            return _as_it_stands(trace)
        return Reading("rewritten", counts_samples=True, rewrite=lambda: repairs.apply(trace.inputs[0]))

    def _undecided(self, step: Step | None) -> Reading:
        return Reading("either", layer=self._describe(step) if step else "")

    def _describe(self, step: Step) -> str:
        return f"{kind_name(step.op)} layer '{printable(layer_name(step.op, self.tensor_names))}'"

    def _trace(self, enlarged: Sequence[int]) -> AxisTrace:
        return AxisTrace(self.graph, self.attributes, self.ops, enlarged)


def _is_image(spec: TensorSpec) -> bool:
    if len(spec.shape) != 4 or spec.shape[0] != 1:
        return False
    return spec.layout == "NC4HW4" or any(spec.shape[axis] in (1, 3, 4) for axis in (1, 3))


def _as_it_stands(trace: AxisTrace) -> Reading:
    places = map(trace.tensors.place, trace.outputs)
    return Reading("graph", counts_samples=True, sample_axes=tuple(place and place.axis for place in places))


def _is_orderly(trace: AxisTrace) -> bool:
    """Whether samples stay apart, and each output has them joined, on an axis of their own, or not at all."""
    tensors = trace.tensors
    return trace.keeps_apart and all(
        (place := tensors.place(x)) is None
        or tensors.is_joined(x)
        or x.meta["example"].shape[place.axis] == 1
        for x in trace.outputs
    )


def _displacing(trace: AxisTrace) -> Step | None:
    """The last call that takes the samples off axis 0."""
    joined = trace.tensors.is_joined
    moves = (x for x in reversed(trace.steps) if any(map(joined, x.sources)) and not joined(x.node))
    return next((x for x in moves if isinstance(x.node.meta["example"], Tensor)), None)


def _fails_at_any_length(trace: AxisTrace, step: Step) -> bool:
    """Whether the failure rests on a constant of the graph, and not on the length that it was probed at."""
    tensors = trace.tensors
    varying = [x for x in step.node.all_input_nodes if tensors.varies(x)]
    place = step.place(0) if step.reshapes else None
    if place and place.run and step.node.all_input_nodes == [step.args[0]]:
        return True
    # A table may be too short for the probe, and a constant's size may be the very length that is meant.
    counts = not tensors.counters.isdisjoint(varying) or (not place and varying != step.sources)
    broadcasts = step.has(Trait.ELEMENTWISE) or step.callee in (movement.expand, matrices.matmul)
    return not (counts or broadcasts or trace.mixing or _meets_other_input(trace, step))


def _meets_other_input(trace: AxisTrace, step: Step) -> bool:
    others = [x for x in trace.graph.find_nodes(op="placeholder") if x not in trace.inputs]
    return step.node in _descendants(trace.graph, others)


def _descendants(graph: fx.Graph, first: Iterable[fx.Node]) -> set[fx.Node]:
    found = set(first)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
