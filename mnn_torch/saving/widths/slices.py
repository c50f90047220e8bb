"""How slices hand the track of the classes on. A border beyond the classes moves with their number."""

import itertools
from dataclasses import replace

from ...format import schema
from ...format.schema import NetSource, OpType
from .rules import follows, without_axes
from .tracks import Conflict, Step, Track

_FROM_ONNX = 1


@follows(OpType.Slice)
def split(s: Step) -> list[Track | None]:
    track, p = s.track, s.op.main
    if p.axis % len(s.shape) != track.axis:
        return [track] * len(s.outputs)
    s.need_alone()
    borders = list(itertools.accumulate((x.meta.shape[track.axis] for x in s.outputs), initial=0))
    moved = [
        track.bound(border, s.growth) for border in [*borders, *[track.count] * (borders[-1] < track.count)]
    ]
    lengths = tuple(stop - start for start, stop in itertools.pairwise(moved))
    # In this spelling several numbers are lengths, and one number is a count of equal pieces.
    table = replace(p, slice_points=lengths if len(lengths) > 1 else (1,), source_type=NetSource.TENSORFLOW)
    s.changes.ops[s.position] = replace(s.op, main=table, input_indexes=s.op.input_indexes[:1])
    return [track.piece(start, stop) for start, stop in itertools.pairwise(borders)]


@follows(OpType.SliceTf)
def crop(s: Step) -> list[Track | None]:
    track, size = s.track, s.shape[s.track.axis]
    start = s.ints(1)[track.axis] % size
    stop = start + s.outputs[0].meta.shape[track.axis]
    piece, begin, end = _moved(s, start, stop)
    s.set(1, track.axis, begin)
    if s.literal(2, track.axis) != -1:
        s.set(2, track.axis, end - begin)
    return [piece]


@follows(OpType.StridedSlice)
def strided_slice(s: Step) -> list[Track | None]:
    p, track, size = s.op.main, s.track, s.shape[s.track.axis]
    from_onnx = p.from_type == _FROM_ONNX
    if not from_onnx and len(s.inputs) > 4:
        raise Conflict("assigns to a part of the tensor")
    entry, axis = _onnx_entry(s) if from_onnx else _tensorflow_entry(s)
    if entry is None:
        return [track._replace(axis=axis)]
    bit = 0 if from_onnx else 1 << entry
    begin, end = (
        None if mask & bit else s.ints(i)[entry] for i, mask in ((1, p.begin_mask), (2, p.end_mask))
    )
    if p.shrink_axis_mask & bit:
        position = _one_value(s, begin or 0)
        s.set(1, entry, position)
        s.set(2, entry, position + 1)
        return [None]
    steps = 4 if from_onnx else 3
    if len(s.inputs) > steps and s.ints(steps)[entry] != 1:
        raise Conflict("takes the values of a box in steps")
    piece, start, stop = _moved(s, *slice(begin, end).indices(size)[:2])
    grown = track.size(s.shape, s.growth)
    if begin is not None:
        s.set(1, entry, start)
    if end is not None and not stop == grown <= (s.literal(2, entry) or 0):
        s.set(2, entry, stop)
    return [piece and piece._replace(axis=axis)]


@follows(OpType.Gather, OpType.GatherV2)
def gather(s: Step) -> list[Track | None]:
    p, track, indices = s.op.main, s.track, s.inputs[1].meta
    axis = (p.axis if isinstance(p, schema.Axis) else s.ints(2)[0] if len(s.inputs) > 2 else 0) % len(s.shape)
    if axis != track.axis:
        return [track._replace(axis=track.axis + (indices.ndim - 1) * (axis < track.axis))]
    for element, position in enumerate(s.ints(1)):
        s.set(1, element, _one_value(s, position))
    return [None]


@follows(OpType.Unpack)
def unpack(s: Step) -> list[Track | None]:
    axis = s.op.main.axis % len(s.shape)
    if axis == s.track.axis:
        raise Conflict("has an output for each value")
    return [without_axes(s.track, [axis])] * len(s.outputs)


def _moved(s: Step, start: int, stop: int) -> tuple[Track | None, int, int]:
    """The track in a slice of the tracked axis, and that slice's new bounds."""
    if (start, stop) == (0, s.shape[s.track.axis]):
        return s.track, 0, s.track.size(s.shape, s.growth)
    s.need_alone()
    return s.track.piece(start, stop), s.track.bound(start, s.growth), s.track.bound(stop, s.growth)


def _one_value(s: Step, position: int) -> int:
    """Where a single value that an op picks moves to."""
    s.need_alone()
    position %= s.track.count
    if s.track.piece(position, position + 1):
        raise Conflict("picks a single class")
    return s.track.bound(position, s.growth)


def _onnx_entry(s: Step) -> tuple[int | None, int]:
    """Which element of the bounds is the tracked axis's, if any, and where that axis is in the result."""
    axes = [axis % len(s.shape) for axis in s.ints(3)] if len(s.inputs) > 3 else list(range(len(s.ints(1))))
    return axes.index(s.track.axis) if s.track.axis in axes else None, s.track.axis


def _tensorflow_entry(s: Step) -> tuple[int | None, int]:
    p, count = s.op.main, len(s.ints(1))
    bits = [1 << entry for entry in range(count)]
    named = sum(not (p.ellipsis_mask | p.new_axis_mask) & bit for bit in bits)
    source = result = 0
    for entry, bit in enumerate(bits):
        if p.ellipsis_mask & bit:
            if source + (skipped := len(s.shape) - named) > s.track.axis:
                break
            source, result = source + skipped, result + skipped
        elif p.new_axis_mask & bit:
            result += 1
        elif source == s.track.axis:
            return entry, result
        else:
            source, result = source + 1, result + (not p.shrink_axis_mask & bit)
    return None, result + s.track.axis - source
