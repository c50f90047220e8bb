"""Following the outputs of some layers through the rest of a file's graph."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ...format import schema
from ...format.schema import BinaryOpOperation as Binary
from ...format.schema import EltwiseType, Op, OpType
from ...format.schema import UnaryOpOperation as Unary
from ...graph.traits import Trait, has
from ...importer.walk import Walk
from . import slices  # noqa: F401  It fills the registry.
from .rules import RULES, channel_axis
from .tracks import Changes, Conflict, Step, Track

_NEUTRAL = {Binary.ADD: 0.0, Binary.SUB: 0.0, Binary.MUL: 1.0, Binary.DIV: 1.0, Binary.REALDIV: 1.0}
_NEUTRAL_ELTWISE = {EltwiseType.SUM: 0.0, EltwiseType.SUB: 0.0, EltwiseType.PROD: 1.0}
_CLASS_COUNTS = {OpType.DetectionOutput: "class_count", OpType.DetectionPostProcess: "num_classes"}


class Following:
    """What it takes to give ``growth`` more classes to the layers at the positions ``heads``.

    Each has ``count`` values for each of its boxes, of which ``classes`` are the classes. With
    ``trusting``, a tensor that joins theirs is taken to come from a layer that changes alike.
    """

    def __init__(
        self,
        walk: Walk,
        heads: Collection[int],
        count: int,
        classes: range,
        growth: int,
        *,
        trusting: bool = False,
    ) -> None:
        self.walk, self.growth, self.trusting = walk, growth, trusting
        self.changes = Changes()
        self.tracks: dict[int, Track] = {}
        self.lost: set[int] = set()
        """Tensors that depend on the width in a way that no rule knows."""
        self.path: list[Op] = []
        """The ops that read the classes."""
        self.conflict: Conflict | None = None
        self.is_decoded = False
        """Whether the classes meet constants or an exponential, as a box's coordinates do."""
        self._writers: dict[int, int] = {}
        for position, (inputs, outputs) in walk.lowered.items():
            op = walk.ops[position]
            tracks = [self.tracks.get(tensor) for tensor in op.input_indexes]
            try:
                found = self._follow(Step(position, op, inputs, outputs, tracks, growth, self.changes))
            except Conflict as conflict:
                self.conflict, conflict.position = conflict, position
                break
            if position in heads:
                self.changes.layers[position] = Track(channel_axis(outputs[0]), count, classes)
                found = [self.changes.layers[position]]
            for tensor, track in zip(op.output_indexes, found or (), strict=False):
                self.tracks.update({tensor: track} if track else {})
            self.lost.update(op.output_indexes if found is None else ())
            self._writers.update(dict.fromkeys(op.output_indexes, position))

    @property
    def is_scored(self) -> bool:
        """Whether the classes go through a sigmoid or a softmax."""
        return any(op.type in (OpType.Sigmoid, OpType.Softmax) or _is(op, Unary.SIGMOID) for op in self.path)

    def keeps_boxes_apart(self, outputs: Sequence[int]) -> bool:
        """Whether each of these tensors that holds the classes has an axis for the values of a box."""
        tracked = [(self.tracks[i], self.walk.value(i).meta.shape) for i in outputs if i in self.tracks]
        return self.lost.isdisjoint(outputs) and all(track.is_alone(shape) for track, shape in tracked)

    def _follow(self, s: Step) -> list[Track | None] | None:
        """The tracks of the op's outputs, or None if they are lost."""
        kind, is_lost = s.op.type, not self.lost.isdisjoint(s.op.input_indexes)
        reads_shape = has(kind, Trait.SHAPE_ONLY) and not has(kind, Trait.ELEMENTWISE)
        if reads_shape or not (is_lost or any(s.tracks)):
            return []
        self.path.append(s.op)
        if has(kind, Trait.CONVOLVES) or kind == OpType.InnerProduct:
            raise Conflict("has weights for each of its inputs")
        if is_lost:
            if has(kind, Trait.RESHAPES | Trait.SELECTS) and s.inputs[0].exact:
                raise Conflict("rearranges a tensor in which the classes cannot be found")
            return None
        self.is_decoded |= _is(s.op, Unary.EXP)
        if kind == OpType.Identity:
            return s.tracks
        if kind in (OpType.Concat, OpType.Pack):
            return [self._join(s)]
        if has(kind, Trait.BROADCASTS):
            return [self._broadcast(s)]
        if kind in _CLASS_COUNTS:
            is_box = s.tracks[0] is not None and s.tracks[0].count == 4
            return [] if self.trusting and is_box else _detect(s)
        if s.tracks[0] and not any(s.tracks[1:]):
            if kind in RULES:
                return RULES[kind](s)
            if has(kind, Trait.KEEPS_WIDTH) and _keeps_axis(s):
                return [s.track]
        if any(
            track and not track.is_alone(x.meta.shape) for track, x in zip(s.tracks, s.inputs, strict=True)
        ):
            raise Conflict("reads an axis that holds both boxes and classes")
        return None if all(x.exact for x in s.outputs) else []

    def _join(self, s: Step) -> Track:
        shape, tracked = s.outputs[0].meta.shape, [track for track in s.tracks if track]
        track, axis = tracked[0], (s.op.main.axis if s.op.main else 0) % len(shape)
        along = s.op.type == OpType.Concat and axis == track.axis
        index = s.tracks.index(track)
        if along and len(tracked) == 1 and track.is_alone(s.inputs[index].meta.shape):
            return track.placed(axis, shape[axis], sum(x.meta.shape[axis] for x in s.inputs[:index]))
        fits = not along or shape[axis] % (track.count * track.inner) == 0
        if set(tracked) != {track} or not fits or not (self.trusting or all(s.tracks)):
            raise Conflict("joins the classes with a tensor that keeps the old width")
        return track._replace(axis=track.axis + (s.op.type == OpType.Pack and axis <= track.axis))

    def _broadcast(self, s: Step) -> Track:
        shape = s.outputs[0].meta.shape
        pairs = list(zip(s.tracks, s.inputs, strict=True))
        found = {t._replace(axis=t.axis + len(shape) - x.meta.ndim) for t, x in pairs if t}
        track = found.pop()
        for tensor, (own, x) in zip(s.op.input_indexes, pairs, strict=True):
            from_end = track.axis - len(shape)
            size = x.meta.shape[from_end] if -from_end <= x.meta.ndim else 1
            stored = None if own else self._stored(tensor)
            self.is_decoded |= x.const is not None or stored is not None
            if found or (own and size != shape[track.axis]):
                raise Conflict("broadcasts the classes against other values")
            if not own and size > 1 and stored is not None:
                self._resize_constant(stored, track, size, from_end, _neutral(s.op))
            elif not own and size > 1 and not self.trusting:
                raise Conflict("combines the classes with a tensor that keeps the old width")
        return track

    def _stored(self, tensor: int) -> int | None:
        """The position of the Const that ``tensor`` is, apart from casts and its layout."""
        while (position := self._writers.get(tensor)) is not None:
            op = self.walk.ops[position]
            if has(op.type, Trait.STORED):
                return position
            if len(op.input_indexes) != 1 or not has(op.type, Trait.ELEMENTWISE | Trait.VIEW):
                break
            if op.input_indexes[0] == tensor:
                break
            tensor = op.input_indexes[0]
        return None

    def _resize_constant(
        self, position: int, track: Track, size: int, axis: int, neutral: float | None
    ) -> None:
        dims = self.walk.ops[position].main.dims
        axes = [i for i in (len(dims) + axis, *reversed(range(len(dims)))) if i >= 0 and dims[i] == size]
        if not axes:
            raise Conflict("combines the classes with a constant that has no axis for them")
        self.changes.constants[position] = track._replace(axis=axes[0]), neutral


def _detect(s: Step) -> list[Track | None]:
    """An op that picks boxes, whose table counts the classes of its second input."""
    p, field, track = s.op.main, _CLASS_COUNTS[s.op.type], s.tracks[1]
    # TFLite's count leaves out a background class.
    counts = (getattr(p, field), getattr(p, field) + (s.op.type == OpType.DetectionPostProcess))
    if track is None or sum(map(bool, s.tracks)) > 1 or track.inner > 1 or track.count not in counts:
        raise Conflict("does not take these values as its class scores")
    s.changes.ops[s.position] = replace(s.op, main=replace(p, **{field: counts[0] + s.growth}))
    return []


def _keeps_axis(s: Step) -> bool:
    shape = s.outputs[0].meta.shape
    return len(shape) == len(s.shape) and shape[s.track.axis] == s.shape[s.track.axis]


def _is(op: Op, operation: Unary) -> bool:
    return isinstance(op.main, schema.UnaryOp) and op.main.op_type == operation


def _neutral(op: Op) -> float | None:
    if isinstance(op.main, schema.Eltwise):
        return _NEUTRAL_ELTWISE.get(op.main.type)
    return _NEUTRAL.get(op.main.op_type) if isinstance(op.main, schema.BinaryOp) else None
