"""Finding a model's heads, and which of them do the same job at different scales."""

from collections import Counter, defaultdict
from typing import NamedTuple

from torch import nn

from ..format.errors import printable
from ..format.schema import OpType
from ..graph.layers import Layer
from ..graph.traits import Trait, has
from ..model.module import Model
from ..saving.widths.source import SourceGraph
from .classes import readings


class Siblings(NamedTuple):
    layers: list[str]
    width: int
    """The values that each gives for a box."""
    outputs: list[str]

    def __str__(self) -> str:
        outputs = ", ".join(f"'{printable(name)}'" for name in self.outputs)
        return f"layer={self.layers}: width {self.width}, feeds {outputs}"


def replaceable(model: Model) -> list[Layer]:
    """The convolutions and linear layers of the main graph."""
    return [x for x in model.layers if isinstance(getattr(model, x.identifier, None), nn.Conv2d | nn.Linear)]


def heads(model: Model) -> list[Layer]:
    """Those of them that feed no other, apart from one that weighs a softmax's bins into a distance."""
    candidates, bins, feeding = {x.position for x in replaceable(model)}, set[str](), set[str]()
    for layer in model.layers:
        if (
            not bins.isdisjoint(layer.inputs[:1])
            and layer.position in candidates
            and _has_one_output(model, layer)
        ):
            candidates.remove(layer.position)
        if layer.type == "Softmax" or (has(layer.type, Trait.VIEW) and not bins.isdisjoint(layer.inputs[:1])):
            bins.update(spec.name for spec in layer.outputs)
    found = []
    for layer in reversed(model.layers):
        feeds = not feeding.isdisjoint(spec.name for spec in layer.outputs)
        if layer.position in candidates and not feeds:
            found.append(layer)
        if (feeds or layer.position in candidates) and not has(layer.type, Trait.SHAPE_ONLY):
            feeding.update(layer.inputs)
    return found[::-1]


def _has_one_output(model: Model, layer: Layer) -> bool:
    return len(getattr(model, layer.identifier).weight) == 1


def grouped(model: Model, graph: SourceGraph) -> list[Siblings]:
    """The heads, grouped by their width and by what is done with their results."""
    fed = {head: _outputs_after(model, head) for head in heads(model)}
    readers = Counter(name for names in fed.values() for name in names)
    groups: dict[object, Siblings] = {}
    scales: dict[object, Counter[int]] = defaultdict(Counter)
    for head, outputs in fed.items():
        count, _, following = readings(graph, head.position)[0]
        work = frozenset(_work(op.type) for op in following.path) - {None}
        shared = tuple(name for name in outputs if readers[name] > 1)
        key = count, work, shared, [*following.tracks.values()][-1].classes
        # Two heads with outputs of their own, on maps of one size, have different jobs.
        result = graph.walk.lowered[head.position][1][0].meta
        pixels = result.numel() // len(getattr(model, head.identifier).weight)
        scales[key][pixels] += not shared
        group = groups.setdefault((key, scales[key][pixels]), Siblings([], count, []))
        group.layers.append(head.identifier)
        group.outputs.extend(name for name in outputs if name not in group.outputs)
    return list(groups.values())


def _work(kind: OpType) -> OpType | None:
    return None if has(kind, Trait.VIEW) else kind


def _outputs_after(model: Model, head: Layer) -> list[str]:
    reached = {spec.name for spec in head.outputs}
    for layer in model.layers:
        if not reached.isdisjoint(layer.inputs) and not has(layer.type, Trait.SHAPE_ONLY):
            reached.update(spec.name for spec in layer.outputs)
    return [spec.name for spec in model.output_specs if spec.name in reached]
