"""Strided views of buffers. Reshaping, slicing and transposing them costs nothing at run time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..code.indices import Index, Integer
from ..code.memory import Buffer, Unsupported

Ints = Sequence[int]

_MOST_ELEMENTS = 2**31 - 1  # Gathers count in 32 bits.


@dataclass(frozen=True, slots=True)
class View:
    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def new(shape: Ints, dtype: torch.dtype = torch.float32, order: Ints | None = None) -> "View":
        """All of a new buffer. ``order`` lists the axes from the outermost in memory."""
        strides, size = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], size = size, size * shape[axis]
        if size > _MOST_ELEMENTS:
            raise Unsupported(f"a tensor has {size:,} elements, past the limit of {_MOST_ELEMENTS:,}")
        return View(Buffer(size, dtype), tuple(shape), tuple(strides))

    @staticmethod
    def constant(x: Tensor) -> "View":
        """A view of these numbers, in row-major order."""
        view = View.new(x.shape, x.dtype)
        view.buffer.data = x.detach().contiguous().view(-1)
        return view

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct(self) -> int:
        """The size without the axes that are broadcast."""
        return math.prod([size for size, stride in zip(self.shape, self.strides, strict=True) if stride])

    @property
    def is_constant(self) -> bool:
        return self.buffer.data is not None

    @property
    def is_whole(self) -> bool:
        """Whether it shows each element of its buffer once."""
        size = 1
        for stride, count in sorted(zip(self.strides, self.shape, strict=True)):
            if count > 1 and stride != size:
                return False
            size *= count
        return size == self.buffer.size and not self.offset

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory. Those of one element, or broadcast, keep their places."""
        moving = [axis for axis in range(self.ndim) if self.shape[axis] > 1 and self.strides[axis]]
        ranked = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        return [next(ranked) if axis in moving else axis for axis in range(self.ndim)]

    @property
    def innermost(self) -> int | None:
        """The axis along which elements lie closest."""
        return next((i for i in reversed(self.order) if self.shape[i] > 1 and self.strides[i]), None)

    def tensor(self, flat: Tensor | None = None) -> Tensor:
        """The same view of a tensor that starts with the buffer's elements, by default a constant's own."""
        flat = self.buffer.data if flat is None else flat
        assert flat is not None
        backward = [axis for axis, stride in enumerate(self.strides) if stride < 0]
        view = self.flip(backward)
        x = flat.as_strided(view.shape, view.strides, flat.storage_offset() + view.offset)
        return x.flip(backward) if backward else x

    def index(self, coordinates: Iterable[Integer]) -> Index:
        """The place in the buffer of the element at these first coordinates."""
        return Index(self.offset) + sum(i * step for i, step in zip(coordinates, self.strides, strict=False))

    def axes(self, axes: Iterable[int | None]) -> "View":
        """These axes in this order. None is a new one of one element, and others stay at their first."""
        pairs = [(1, 0) if axis is None else (self.shape[axis], self.strides[axis]) for axis in axes]
        return View(self.buffer, tuple([x for x, _ in pairs]), tuple([x for _, x in pairs]), self.offset)

    def move(self, source: int, destination: int) -> "View":
        axes = [axis for axis in range(self.ndim) if axis != source % self.ndim]
        axes.insert(destination % self.ndim, source)
        return self.axes(axes)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def select(self, axis: int, index: int) -> "View":
        return self.narrow(axis, index, 1).axes(i for i in range(self.ndim) if i != axis % self.ndim)

    def flip(self, axes: Iterable[int]) -> "View":
        for axis in axes:
            self = self.narrow(axis, self.shape[axis] - 1, self.shape[axis], -1)
        return self

    def expand(self, shape: Ints) -> "View":
        own = [stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return View(self.buffer, tuple(shape), (*[0] * (len(shape) - self.ndim), *own), self.offset)

    def split(self, axis: int, outer: int) -> "View":
        """With one axis as two."""
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], stride * inner, stride, *self.strides[axis + 1 :])
        return View(self.buffer, shape, strides, self.offset)

    def windows(self, axis: int, count: int, stride: int, size: int, dilation: int = 1) -> "View":
        """``count`` sliding windows along an axis. A new last axis runs through each."""
        view = self.narrow(axis, 0, count, stride)
        strides = (*view.strides, self.strides[axis] * dilation)
        return View(self.buffer, (*view.shape, size), strides, self.offset)

    def reshape(self, shape: Ints) -> "View | None":
        """The same elements in row-major order, if strides can say that."""
        return View.new(shape).through(View.new(self.shape), self)

    def through(self, source: "View", target: "View") -> "View | None":
        """What this view shows if ``target`` stands for ``source``, a whole view of the same buffer.

        None if strides cannot say that.
        """
        sizes, (before, after) = merged(source.shape, [source.strides, target.strides], source.order)

        def digits(number: int) -> list[int]:
            found = []
            for stride in before:
                digit, number = divmod(number, stride)
                found.append(digit)
            return found

        reach = digits(self.offset)
        offset, strides = target.offset + _dot(reach, after), []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                return None
            step = digits(stride if size > 1 else 0)
            reach = [far + digit * (size - 1) for far, digit in zip(reach, step, strict=True)]
            strides.append(_dot(step, after))
        if any(far >= size for far, size in zip(reach, sizes, strict=True)):
            return None
        return View(target.buffer, self.shape, tuple(strides), offset)


def merged(shape: Ints, strides: Sequence[Ints], axes: Iterable[int]) -> tuple[list[int], list[list[int]]]:
    """The sizes of these axes and each view's strides, with neighbours joined wherever all views allow.

    >>> merged((2, 3, 1, 4), [(12, 4, 4, 1), (0, 0, 0, 1)], range(4))
    ([6, 4], [[4, 1], [0, 1]])
    """
    sizes: list[int] = []
    joined: list[list[int]] = [[] for _ in strides]
    for axis in axes:
        if (size := shape[axis]) == 1:
            continue
        if sizes and all(new[-1] == old[axis] * size for new, old in zip(joined, strides, strict=True)):
            size *= sizes.pop()
            for new in joined:
                new.pop()
        sizes.append(size)
        for new, old in zip(joined, strides, strict=True):
            new.append(old[axis])
    return sizes, joined


def _dot(a: Ints, b: Ints) -> int:
    return sum([x * y for x, y in zip(a, b, strict=True)])
