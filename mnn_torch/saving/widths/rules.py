"""How each op that moves or reads the classes hands their track on."""

from collections.abc import Callable
from dataclasses import replace

from ...format import schema
from ...format.schema import DataFormat, OpType
from ...graph.traits import TRAITS, Trait
from ...importer.values import Value
from .tracks import Conflict, Step, Track

Rule = Callable[[Step], list[Track | None]]
"""Gives the track of each output, or None for one whose shape stays."""

RULES: dict[OpType, Rule] = {}
"""For ops whose first input is tracked, and no other."""


def follows(*kinds: OpType) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def channel_axis(x: Value) -> int:
    return x.meta.ndim - 1 if x.layout == "NHWC" else min(1, x.meta.ndim - 1)


def without_axes(track: Track, axes: list[int]) -> Track:
    return track._replace(axis=track.axis - sum(axis < track.axis for axis in axes))


def _channels_last(rank: int) -> list[int]:
    """The axes of an NCHW tensor in NHWC's order."""
    return [0, *range(2, rank), 1] if rank > 2 else list(range(rank))


@follows(*(OpType[name] for name, row in TRAITS.items() if Trait.RESHAPES in row))
def keep_order(s: Step) -> list[Track | None]:
    return [s.track.reshaped(s.shape, s.outputs[0].meta.shape)]


@follows(OpType.Reshape, OpType.QuantizedReshape)
def reshape(s: Step) -> list[Track | None]:
    p, shape, is_given = s.op.main, s.outputs[0].meta.shape, len(s.inputs) > 1
    if not s.inputs[0].exact or not s.outputs[0].exact:
        raise Conflict("reshapes a tensor whose size depends on data")
    if s.inputs[0].layout == "NC4HW4" and (p is None or getattr(p, "dim_type", None) == DataFormat.NHWC):
        before, after = _channels_last(len(s.shape)), _channels_last(len(shape))
        moved = s.track._replace(axis=before.index(s.track.axis))
        moved = moved.reshaped([s.shape[i] for i in before], [shape[i] for i in after])
        track = moved._replace(axis=after[moved.axis])
        element = moved.axis if is_given else track.axis
    else:
        track = s.track.reshaped(s.shape, shape)
        element = track.axis
    stored, size = s.literal(1, element) if is_given else p.dims[element], track.size(shape, s.growth)
    # A computed size that also counts pixels has to stay free. It follows by itself, or the check fails.
    if (
        stored == -1
        or (stored == 0 and track.axis == s.track.axis)
        or (stored is None and not track.is_alone(shape))
    ):
        return [track]
    if is_given:
        s.set(1, element, size)
    else:
        dims = (*p.dims[:element], size, *p.dims[element + 1 :])
        s.changes.ops[s.position] = replace(s.op, main=replace(p, dims=dims))
    return [track]


@follows(OpType.Permute, OpType.Transpose)
def permute(s: Step) -> list[Track | None]:
    rank = len(s.shape)
    order = s.ints(1) if s.op.type == OpType.Transpose else s.op.main.dims or range(rank)[::-1]
    return [s.track._replace(axis=[axis % rank for axis in order].index(s.track.axis))]


@follows(OpType.ConvertTensor)
def convert(s: Step) -> list[Track | None]:
    order, axis = _channels_last(len(s.shape)), s.track.axis
    was_last, is_last = (x.layout == "NHWC" for x in (s.inputs[0], s.outputs[0]))
    return [
        s.track._replace(axis=axis if was_last == is_last else order[axis] if was_last else order.index(axis))
    ]


@follows(OpType.Scale, OpType.PReLU, OpType.Int8ToFloat, OpType.FloatToInt8)
def per_channel(s: Step) -> list[Track | None]:
    if s.track.axis == channel_axis(s.inputs[0]):
        s.changes.layers[s.position] = s.track
    return [s.track]


@follows(OpType.Reduction, OpType.ArgMax, OpType.ArgMin)
def reduce(s: Step) -> list[Track | None]:
    p, rank = s.op.main, len(s.shape)
    if isinstance(p, schema.ArgMax):
        given = [p.axis if p.axis < rank else 1]
    else:
        given = list(p.dim) or (s.ints(1) if len(s.inputs) > 1 else list(range(rank)))
    axes = [axis % rank for axis in given if axis < rank]
    if s.track.axis in axes:
        s.need_alone()
        return [None]
    return [s.track if s.outputs[0].meta.ndim == rank else without_axes(s.track, axes)]


@follows(OpType.TopKV2)
def top_k(s: Step) -> list[Track | None]:
    if s.track.axis != (s.ints(2)[0] if len(s.inputs) > 2 else -1) % len(s.shape):
        return [s.track, s.track]
    s.need_alone()
    return [None, None]
