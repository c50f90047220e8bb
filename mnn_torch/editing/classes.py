"""Reading from the graph after a head how many values it gives for each box, and which are the classes."""

from collections.abc import Iterator
from typing import NamedTuple

from ..graph.traits import Trait, has
from ..saving.widths.following import Following
from ..saving.widths.rules import channel_axis
from ..saving.widths.source import SourceGraph
from ..saving.widths.tracks import Cut


class Reading(NamedTuple):
    """One way to understand a head, and where the classes then go."""

    count: int  # type: ignore[assignment]
    classes: range
    following: Following


def readings(graph: SourceGraph, head: int, classes: range | None = None) -> list[Reading]:
    """The likeliest readings of the layer at the position ``head``: one, unless the graph leaves a choice.

    If the graph allows none, the only one has a conflict.
    """
    (result, *_) = graph.walk.lowered[head][1]
    width = result.meta.shape[channel_axis(result)]
    # A head has several boxes for each pixel if that is what gives the values of a box an axis of their own.
    for count in range(width, classes.stop - 1 if classes else 0, -1):
        found = _likeliest(graph, head, count, classes) if width % count == 0 else []
        if apart := [x for x in _feasible(found) if x.following.keeps_boxes_apart(graph.outputs)]:
            return apart
    found = _likeliest(graph, head, width, classes)
    return _feasible(found) or found[-1:]


def _feasible(found: list[Reading]) -> list[Reading]:
    return [x for x in found if not x.following.conflict]


def _by_part(graph: SourceGraph, head: int, count: int, classes: range | None) -> Iterator[Reading]:
    """A reading for each of the parts that slices cut the values of a box into, in order."""
    parts = [classes or range(count)]
    while parts:
        following = Following(graph.walk, [head], count, part := parts.pop(), 0, trusting=True)
        if isinstance(cut := following.conflict, Cut) and classes is None:
            parts += part[cut.before :], part[: cut.before]
        else:
            yield Reading(count, part, following)


def _likeliest(graph: SourceGraph, head: int, count: int, classes: range | None) -> list[Reading]:
    """Classes are used, go through a sigmoid or a softmax, and are not decoded as coordinates are.

    A part that cannot change still counts here, or another would be taken in its place.
    """
    found = list(_by_part(graph, head, count, classes))
    found = [x for x in found if not _is_dropped(x.following, graph)] or found
    scored = [x for x in found if x.following.is_scored]
    plain = [x for x in found if not x.following.is_decoded]
    best = [x for x in scored or found if x in (plain or found)]
    if len(best) == 2 and scored and len(best[0].classes) == 1 < len(best[1].classes):
        objectness, after = best
        return [after] if objectness.classes.stop == after.classes.start else best
    return best or found


def _is_dropped(following: Following, graph: SourceGraph) -> bool:
    """Whether slices alone read the classes, and pass them over."""
    only_moved = all(has(op.type, Trait.MOVES | Trait.KEEPS_WIDTH) for op in following.path)
    return only_moved and not following.conflict and following.tracks.keys().isdisjoint(graph.outputs)
