"""A model's graph with every layer's result in view, and runs of it that are measured against MNN's."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..format.schema import Net, Op
from ..graph.program import Program
from ..graph.specs import TensorSpec
from ..graph.traits import Trait, has
from ..importer.convert import start_walk
from ..importer.lowerings.tensor_array import Array
from ..importer.quantized import codes
from ..importer.values import Value
from ..importer.walk import Walk, layer_name
from ..model.module import Model
from .distance import Distance, distance


class Step(NamedTuple):
    """An op of the main graph as it was imported."""

    name: str
    identifier: str
    op: Op
    inputs: list[Value]
    outputs: list[Value]
    int8: bool


class Watched(NamedTuple):
    """A tensor that can be compared."""

    position: int
    node: fx.Node
    value: Value
    rounding: float
    """The distance between its neighbouring values if it is quantised, else 0."""


class Recording:
    """The part of ``net`` that computes ``outputs``, imported with no rewrites at these inputs' shapes."""

    def __init__(
        self, net: Net, specs: Sequence[TensorSpec], inputs: Sequence[Tensor], outputs: Sequence[str]
    ) -> None:
        walk = start_walk(net, specs, [tuple(x.shape) for x in inputs], random_weights=True)
        written = {net.tensor_name[index]: index for op in net.oplists for index in op.output_indexes}
        walk.run(written[name] for name in outputs)
        self.steps = {position: _step(walk, position) for position in walk.lowered}
        self.watched = _watched(walk, outputs)
        self.is_quantised = any(step.int8 for step in self.steps.values())
        self.is_random = any(has(step.op.type, Trait.RANDOM) for step in self.steps.values())
        parts = walk.b.finish([tensor.node for tensor in self.watched.values()])
        parts.graph.output_node().args = (None,)  # So that a run lets go of each result after its last use.
        self.program = Program(parts.graph, parts.attributes, parts.origins).eval()

    def adopt(self, model: Model) -> None:
        """Compute with the layers and parameters that ``model`` has now, on its device and in its dtype."""
        self.program.to(model._anchor)
        for name in (*self.program._modules, *self.program._parameters):
            if (own := getattr(model, name, None)) is not None:
                delattr(self.program, name)
                setattr(self.program, name, own)

    def measure(
        self, inputs: Sequence[Tensor], expected: Mapping[str, Tensor], *, refeed: bool
    ) -> dict[str, Distance]:
        """Each tensor's distance from ``expected``. With ``refeed``, later layers get the expected one."""
        run = _Run(self, expected, refeed)
        try:
            run.run(*inputs)
        except (RuntimeError, ValueError, IndexError):
            # Past a divergence, MNN's tensors and ours need not fit together.
            if not refeed or not any(found.error for found in run.found.values()):
                raise
        return run.found


class _Run(fx.Interpreter):
    def __init__(self, trace: Recording, expected: Mapping[str, Tensor], refeed: bool) -> None:
        super().__init__(trace.program)
        self.extra_traceback = False
        self.trace, self.expected, self.refeed = trace, expected, refeed
        self.found: dict[str, Distance] = {}
        self.names = defaultdict(list)
        for name, tensor in trace.watched.items():
            if name in expected:
                self.names[tensor.node].append(name)

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        for name in self.names.get(n, ()):
            expected = self.expected[name]
            drawn = has(self.trace.steps[self.trace.watched[name].position].op.type, Trait.RANDOM)
            if not drawn:
                self.found[name] = distance(result, expected)
            if (self.refeed or drawn) and result.shape == expected.shape:
                result = expected.to(result, copy=True)  # A later layer may work in place.
        return result


def _step(walk: Walk, position: int) -> Step:
    op, (inputs, outputs) = walk.ops[position], walk.lowered[position]
    annotated = not walk.dispatch.held_in_int8.isdisjoint(op.output_indexes)
    int8 = annotated or any(x.dtype == torch.int8 or codes.is_cast_of_codes(x) for x in (*inputs, *outputs))
    return Step(layer_name(op, walk.tensors), walk.names[position], op, inputs, outputs, int8)


def _watched(walk: Walk, outputs: Sequence[str]) -> dict[str, Watched]:
    """The tensors that MNN can be asked for by name. Of one that is written twice, it has the last value."""
    plan, uses = walk.dispatch.plan, Counter(walk.tensors)
    last = {index: position for position, op in enumerate(walk.ops) for index in op.output_indexes}
    watched = {}
    for position, (_, results) in walk.lowered.items():
        op = walk.ops[position]
        if has(op.type, Trait.STORED) or any(isinstance(x, Array) for x in results):
            continue
        for index, x in zip(op.output_indexes, results, strict=False):
            name = walk.tensors[index]
            grid = plan.grids.get(index) if plan else None
            # In an annotated graph, MNN copies a view or a packed tensor to hand it out, which may round.
            packed = grid is not None and x.layout == "NC4HW4" and index not in walk.dispatch.held_in_int8
            copied = packed or (plan is not None and has(op.type, Trait.VIEW))
            if (copied and name not in outputs) or last[index] != position or uses[name] > 1:
                continue
            rounding = 1.0 if x.dtype in codes.BYTES else abs(grid.scale) if grid else 0.0
            node = walk.b.node(codes.codes_of(walk.b, x) if codes.is_cast_of_codes(x) else x)
            watched[name] = Watched(position, node, x, rounding)
    return watched
