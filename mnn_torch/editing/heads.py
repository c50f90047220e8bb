"""Giving a classifier or a detector another number of classes."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from ..format.errors import MNNError, printable
from ..graph.layers import Layer
from ..model.module import Model
from ..saving.widths.following import Following
from ..saving.widths.source import SourceGraph, source_graph
from ..saving.widths.tracks import Conflict
from ..support.checks import check_count
from .classes import Reading, readings
from .resizing import resize
from .siblings import grouped, heads, replaceable


def replace_head(
    model: Model, width: int, *, layer: str | Sequence[str] | None = None, classes: range | None = None
) -> nn.Module:
    """Put in freshly initialised last layers that give ``width`` values for each box or sample.

    The number of boxes stays. Reshapes, slices and whatever holds a number for each class follow the new
    width. An int8 layer stays one.

    Args:
        model: What :func:`load` returned. It is changed in place.
        width: The number of classes, plus any other values of a box that the same layer gives.
        layer: The name of a convolution or linear layer, or several: a detector has one for each scale.
            It may be left out if the model has a single head.
        classes: Where among the present values of a box the classes are, such as ``range(5, 85)``. The other
            values keep their weights. By default the graph's slices tell, or else all values start afresh.

    Returns:
        The new layer or, for a list of names, an ``nn.ModuleList`` of them.

    Raises:
        MNNError: The model has several heads and ``layer`` names none, or the rest of the graph needs the
            old width. The model is then left as it was.
    """
    check_count("width", width)
    if classes is not None and not (
        isinstance(classes, range) and classes.step == 1 and 0 <= classes.start < classes.stop
    ):
        raise ValueError(
            f"classes must be a range of neighbouring positions, such as range(5, 85), got {classes!r}"
        )
    graph = source_graph(model)
    chosen = _chosen(model, graph, layer)
    count, classes, _ = _reading(model, graph, chosen, classes)
    if width <= count - len(classes):
        raise MNNError(
            f"a width of {width} leaves no class: {count - len(classes)} of the {count} values that layer "
            f"'{chosen[0].identifier}' gives for each box are not classes"
        )
    following = Following(graph.walk, [head.position for head in chosen], count, classes, width - count)
    if following.conflict:
        raise _refusal(model, graph, chosen[0], following.conflict)
    try:
        with torch.inference_mode(False):
            resize(model, graph, following)
    except MNNError as error:
        raise MNNError(
            f"the graph after layer '{chosen[0].identifier}' needs its old width: {error}"
        ) from error
    new = [getattr(model, head.identifier) for head in chosen]
    return new[0] if layer is None or isinstance(layer, str) else nn.ModuleList(new)


def fit_heads(model: Model, outputs: Mapping[str, int]) -> None:
    """Replace each head for which ``outputs`` has another number of channels than the model has."""
    now = {head.identifier: len(getattr(model, head.identifier).weight) for head in heads(model)}
    if changed := {name for name in now if outputs.get(name, now[name]) != now[name]}:
        for group in grouped(model, source_graph(model)):
            if names := [name for name in group.layers if name in changed]:
                replace_head(model, max(group.width * outputs[names[0]] // now[names[0]], 1), layer=names)


def _chosen(model: Model, graph: SourceGraph, layer: str | Sequence[str] | None) -> list[Layer]:
    layers = replaceable(model)
    if layer is None:
        if len(chosen := heads(model)) > 1:
            raise MNNError(
                f"the model has {len(chosen)} heads, so say which to replace:{_listing(model, graph)}"
            )
    else:
        named = {x.name: x for x in layers} | {x.identifier: x for x in layers}
        names = [layer] if isinstance(layer, str) else list(layer)
        if not names:
            raise ValueError("layer must name at least one layer")
        if missing := [name for name in names if name not in named]:
            raise MNNError(f"the model has no convolution or linear layer '{printable(str(missing[0]))}'")
        chosen = list(dict.fromkeys(named[name] for name in names))
    if not chosen:
        raise MNNError("the model has no convolution or linear layer")
    for head in chosen:
        if getattr(getattr(model, head.identifier), "groups", 1) != 1:
            raise MNNError(f"layer '{head.identifier}' has groups, so its outputs are tied to its inputs")
    return chosen


def _reading(model: Model, graph: SourceGraph, chosen: list[Layer], classes: range | None) -> Reading:
    """The one reading that all the chosen heads share."""
    found = []
    for head in chosen:
        reading, *others = readings(graph, head.position, classes)
        if classes and classes.stop > reading.count:
            raise MNNError(f"layer '{head.identifier}' gives {reading.count} values, so it lacks {classes}")
        if reading.following.conflict:
            raise _refusal(model, graph, head, reading.following.conflict)
        if others:
            choices = " or ".join(f"classes={x.classes}" for x in (reading, *others))
            raise MNNError(
                f"the graph does not show which of the {reading.count} values of layer '{head.identifier}' "
                f"are the classes; pass {choices}"
            )
        found.append(reading)
        if reading[:2] != found[0][:2]:
            raise MNNError(
                f"layers '{chosen[0].identifier}' and '{head.identifier}' do not give the same values for "
                f"each box, so replace them apart. The heads are:{_listing(model, graph)}"
            )
    return found[0]


def _refusal(model: Model, graph: SourceGraph, head: Layer, conflict: Conflict) -> MNNError:
    culprit = next(x for x in model.layers if x.position == conflict.position)
    listing = f". The heads are:{_listing(model, graph)}" if len(heads(model)) > 1 else ""
    return MNNError(
        f"the graph after layer '{head.identifier}' needs its old width: "
        f"{culprit.type} layer '{printable(culprit.name)}' {conflict}{listing}"
    )


def _listing(model: Model, graph: SourceGraph) -> str:
    return "".join(f"\n  {group}" for group in grouped(model, graph))
