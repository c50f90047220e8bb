"""Where a layer's outputs lie in the tensors after it, and what has to change with their number."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...format.schema import Op
from ...importer.values import Sym, Value


class Conflict(Exception):
    """The graph cannot take another width. The message says why, of the op at ``position``."""

    position = 0


class Cut(Conflict):
    """An op cuts through the classes, after the first ``before`` of them."""

    def __init__(self, before: int) -> None:
        super().__init__("cuts through the classes")
        self.before = before


class Track(NamedTuple):
    """An axis that runs over boxes, then over each one's ``count`` values, then over ``inner`` positions.

    A classifier has one box. Only the values in ``classes`` become more or fewer.
    """

    axis: int
    count: int  # type: ignore[assignment]
    classes: range
    inner: int = 1

    def is_alone(self, shape: Sequence[int]) -> bool:
        """Whether the axis holds the values of one box and nothing else."""
        return shape[self.axis] == self.count

    def size(self, shape: Sequence[int], growth: int) -> int:
        """The size of the axis with ``growth`` more classes."""
        return shape[self.axis] // self.count * (self.count + growth)

    def bound(self, position: int, growth: int) -> int:
        """Where the border before the value at ``position`` moves to."""
        if self.classes.start < position < self.classes.stop:
            raise Cut(position - self.classes.start)
        return position + growth * (position >= self.classes.stop)

    def piece(self, start: int, stop: int) -> "Track | None":
        """The track in the values from ``start`` to ``stop``, if the classes are among them."""
        if self.bound(stop, 1) - self.bound(start, 1) == stop - start:
            return None
        return self.placed(self.axis, stop - start, -start)

    def placed(self, axis: int, count: int, shift: int) -> "Track":
        return Track(axis, count, range(self.classes.start + shift, self.classes.stop + shift))

    def sources(self, size: int, growth: int) -> tuple[np.ndarray, np.ndarray]:
        """For each position on the grown axis, the old one that is most like it, and whether it is a class.

        >>> [x.tolist() for x in Track(0, 3, range(1, 3)).sources(6, 1)]
        [[0, 1, 2, 2, 3, 4, 5, 5], [False, True, True, True, False, True, True, True]]
        """
        start, stop = self.classes.start, self.classes.stop
        classes = np.minimum(np.arange(start, stop + growth), stop - 1)
        values = np.concatenate([np.arange(start), classes, np.arange(stop, self.count)])
        index = np.arange(size).reshape(-1, self.count, self.inner)[:, values].reshape(-1)
        value = index // self.inner % self.count
        return index, (start <= value) & (value < stop)

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> "Track":
        """The track once the tensor is reshaped from ``old`` to ``new``."""
        step = self.inner * math.prod(old[self.axis + 1 :])
        strides = [math.prod(new[axis + 1 :]) for axis in range(len(new))]
        fitting = [
            axis
            for axis, stride in enumerate(strides)
            if stride and step % stride == 0 and new[axis] * stride % (step * self.count) == 0
        ]
        if not fitting or not step:
            raise Conflict("spreads the values of a box over several axes")
        # One value fits any axis of size 1 at its place, and both neighbours. Axis 0 is the batch's.
        own = [axis for axis in fitting if new[axis] == self.count and axis]
        if len(own) == 1 or (own and self.is_alone(old)):
            axis = self.axis if self.axis in own else own[-1]
        else:
            axis = max(fitting, key=lambda axis: (new[axis] > 1, axis))
        return self._replace(axis=axis, inner=step // strides[axis])


@dataclass
class Changes:
    """What has to change in the file, by the position of the op."""

    ops: dict[int, Op] = field(default_factory=dict)
    """Ops with another table."""
    settings: dict[int, dict[int, dict[int, int]]] = field(default_factory=dict)
    """New numbers for an op's inputs, such as a shape, by input and element."""
    layers: dict[int, Track] = field(default_factory=dict)
    """Layers that hold numbers for each channel."""
    constants: dict[int, tuple[Track, float | None]] = field(default_factory=dict)
    """Constants that hold numbers for each class, with the number that would change nothing."""


@dataclass
class Step:
    """An op, some of whose inputs are tracked."""

    position: int
    op: Op
    inputs: list[Value]
    outputs: list[Value]
    tracks: list[Track | None]
    growth: int
    changes: Changes

    @property
    def track(self) -> Track:
        """That of the first input."""
        assert self.tracks[0] is not None
        return self.tracks[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.inputs[0].meta.shape)

    def ints(self, index: int) -> list[int]:
        """The numbers in an input that is a setting, at the example's sizes."""
        x = self.inputs[index]
        if not x.is_static:
            raise Conflict("has settings that depend on data")
        return [int(item.probe if isinstance(item, Sym) else item) for item in x.elements]

    def literal(self, index: int, element: int) -> int | None:
        """An element of such an input, unless it is computed when the model runs."""
        self.ints(index)
        item = self.inputs[index].elements[element]
        return item if isinstance(item, int) else None

    def set(self, index: int, element: int, number: int) -> None:
        if self.literal(index, element) != number:
            self.changes.settings.setdefault(self.position, {}).setdefault(index, {})[element] = number

    def need_alone(self) -> None:
        if not self.track.is_alone(self.shape):
            raise Conflict("works along an axis that holds both boxes and classes")
