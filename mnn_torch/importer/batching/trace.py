"""Following the first axis of some inputs through a graph, by probing it again with that axis enlarged."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, fx

from ...format.schema import Op
from ...graph.traits import Trait
from ...ops import indexing
from ...ops.recurrent import Recurrence
from ...support import sizes
from .. import probe
from . import rules
from .steps import COUNT, Place, Step, Tensors


class AxisTrace:
    """Iterating yields each call that the axis reaches, and then probes it, up to the first that fails."""

    def __init__(
        self, graph: fx.Graph, attributes: dict[str, Any], ops: Sequence[Op], enlarged: Sequence[int]
    ) -> None:
        self.graph, self._ops = graph, ops
        self.tensors = Tensors(attributes)
        self.inputs = [x for i, x in enumerate(graph.find_nodes(op="placeholder")) if i in enlarged]
        self.mixing: Step | None = None
        """The first call that may combine, drop or reorder positions on the axis."""
        self.failure: Step | None = None
        self._steps: dict[fx.Node, Step] = {}
        for node in self.inputs:
            one = node.meta["example"]
            self.tensors.values[node] = probe.meta((COUNT, *one.shape[1:]), one.dtype)
            self.tensors.places[node] = Place(0, 1)

    def __iter__(self) -> Iterator[Step]:
        for node in self.graph.nodes:
            if node.op == "output" or self.tensors.values.keys().isdisjoint(node.all_input_nodes):
                continue
            step = self._steps[node] = Step(node, self._ops[node.meta["op"]], self.tensors)
            yield step
            args, kwargs = self.tensors.resolve((step.args, node.kwargs))
            try:
                result = node.meta["probe"](*args, **kwargs)
            except Exception:
                self.failure = step
                return
            self._record(step, result)

    @property
    def keeps_apart(self) -> bool:
        """Whether the graph runs, and gives each sample the numbers that it would get alone."""
        return not (self.failure or self.mixing) and self.tensors.counters.isdisjoint(self.outputs)

    @property
    def steps(self) -> list[Step]:
        return list(self._steps.values())

    @property
    def outputs(self) -> list[fx.Node]:
        results: Any = self.graph.output_node().args[0]
        return list(results)

    def _record(self, step: Step, result: Any) -> None:
        node = step.node
        if result is None or (isinstance(result, int | float) and result == node.meta["example"]):
            return
        self.tensors.values[node] = result
        if isinstance(result, Tensor):
            # An item of a tuple is judged as the result of the call that made the tuple.
            is_item = node.target is operator.getitem and not isinstance(step.value(0), Tensor)
            self._locate(node, self._steps[node.all_input_nodes[0]] if is_item else step)
        elif node.target is sizes.to_numbers:
            self.mixing = self.mixing or step

    def _locate(self, node: fx.Node, step: Step) -> None:
        """Find the axis in a result of ``step``, and note whether the call may have mixed it."""
        tensors = self.tensors
        if place := _place_of(node, step):
            tensors.places[node] = place
        varying = [x for x in step.node.all_input_nodes if x in tensors.values]
        holding = [x for x in varying if isinstance(tensors.values[x], Tensor) and x not in tensors.counters]
        if not tensors.counters.isdisjoint(varying):
            apart = place is not None and rules.picks_own_rows(step, place)
        else:
            apart = place is not None and place.run > 0 and rules.keeps_apart(step)
        if not apart and not holding and step.layer is None and not step.has(Trait.RANDOM):
            tensors.counters.add(node)  # It does no harm until it meets the samples.
        elif not apart:
            self.mixing = self.mixing or step


def _place_of(node: fx.Node, step: Step) -> Place | None:
    grown = step.tensors.grown_axes(node)
    if len(grown) != 1:
        return None
    (axis,) = grown
    one, many = node.meta["example"], step.tensors.values[node]
    merged = any(step.tensors.places[x].merged for x in step.sources)
    if step.reshapes and (before := step.place(0)):
        merged |= one.shape[axis] > step.args[0].meta["example"].shape[before.axis]
    if many.shape[axis] != COUNT * one.shape[axis]:
        return Place(axis, 0, merged)
    if step.reshapes and step.place(0):
        return Place(axis, _run_after_reshape(step, one, many, axis), merged)
    if step.callee is Recurrence or (
        step.callee is indexing.gather and step.args[1] in step.tensors.counters
    ):
        return Place(axis, one.shape[axis], merged)  # The rules check the order of their rows.
    return Place(axis, _run_after_call(step, one.shape[axis]), merged)


def _run_after_reshape(step: Step, one: Tensor, many: Tensor, axis: int) -> int:
    """A reshape keeps the distance in flat order from one sample to the next."""
    before = step.tensors.places[step.args[0]]
    distance = before.run * step.value(0).shape[before.axis + 1 :].numel()
    run, rest = divmod(distance, max(many.shape[axis + 1 :].numel(), 1))
    return 0 if rest or not run or one.shape[axis] % run else run


def _run_after_call(step: Step, size: int) -> int:
    """Any other call must find the axis at one size and order in all its operands, and leave it so."""
    places = step.tensors.places
    found = {(x.meta["example"].shape[places[x].axis], places[x].run) for x in step.sources}
    (before, run), *others = found or [(size, size)]
    return run if before == size and not others else 0
