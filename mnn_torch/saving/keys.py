"""Making a saved file load with the parameters that the module has, whatever their values have become."""

from collections.abc import Iterator

from torch import nn

from ..format.schema import Net, Op
from ..importer.learning.marks import Mark, place, with_marks
from ..model.module import Model
from ..model.provenance import ops_by_graph
from ..model.weights import Weight, weights_of

_OPPOSITES: dict[Mark, Mark] = {"trains": "fixed", "fixed": "trains", "shared": "apart", "apart": "shared"}


def with_same_parameters(net: Net, model: Model, saved: Model) -> Net:
    """``net`` with a mark wherever ``saved``, its import, has a weight otherwise than ``model``."""
    ops, theirs = ops_by_graph(net), {weight.name: weight for weight in weights_of(saved)}
    sources = ops_by_graph(model.source.net)
    writers = {(graph, op.output_indexes): op for graph in ops for op in ops[graph]}
    added: list[tuple[str, Mark]] = []
    removed: list[tuple[str, Mark]] = []
    sharing = _sharing(model), _sharing(saved)
    for weight in weights_of(model):
        graph, other = weight.origin.graph, theirs.get(weight.name)
        op: Op | None = writers.get((graph, sources[graph][weight.origin.op].output_indexes))
        op = ops[graph][other.origin.op] if other else op
        if op is None:
            continue
        for mark in _marks(model, weight, other, *(names.get(weight.name, ()) for names in sharing)):
            added.append((place(graph, op), mark))
            removed.append((place(graph, op), _OPPOSITES[mark]))
        if other and isinstance(weight.owner, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            has_bias = weight.owner.bias is not None
            if has_bias != (other.owner.bias is not None):
                (removed if has_bias else added).append((place(graph, op), "unbiased"))
    return with_marks(net, added, removed)


def _marks(
    model: Model, weight: Weight, other: Weight | None, ours: tuple[str, ...], theirs: tuple[str, ...]
) -> Iterator[Mark]:
    fixed = weight.origin in (model.source.fixed or ())
    if other is None:
        if not weight.origin.field:
            yield "fixed" if fixed else "trains"
    elif model.source.fixed is not None:  # A pickle of 0.1.0 has no opinion on the rest.
        if not fixed and not other.held.requires_grad:
            yield "trains"
        if fixed and other.held.requires_grad and not weight.held.requires_grad:
            yield "fixed"
        if ours != theirs and not weight.name.endswith(".bias"):
            yield "shared" if ours else "apart"


def _sharing(model: Model) -> dict[str, tuple[str, ...]]:
    """For each weight that layers of the file share, the first and the last of its names."""
    groups: dict[int, list[Weight]] = {}
    for weight in weights_of(model):
        if (parameter := weight.parameter) is not None:
            groups.setdefault(id(parameter), []).append(weight)
    shared = [group for group in groups.values() if len({weight.origin for weight in group}) > 1]
    return {weight.name: (group[0].name, group[-1].name) for group in shared for weight in group}
