"""Covering the elements of a step with vectors."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

from ..code.indices import Index, Integer
from ..code.memory import Kernel, Offsets
from ..plan.views import Ints, View, merged
from .primitives import Lanes


def even_tile(size: int, most: int) -> int:
    """The smallest tile that covers ``size`` in as few steps as ``most`` does.

    >>> even_tile(14, 8)
    7
    """
    return math.ceil(size / math.ceil(size / most))


def tile_start(k: Kernel, step: Index, tile: int, size: int) -> Index:
    """The last tile overlaps the one before it, so that no code is needed for a remainder."""
    return k.minimum(step * tile, size - tile)


class Space:
    """The axes of some views of one shape, in the first one's order in memory, joined where they can be.

    ``inner`` views have more axes after those, which are kept apart and come last.
    """

    def __init__(self, views: Sequence[View], inner: Sequence[View] = ()) -> None:
        first, every = views[0], [*views, *inner]
        sizes, strides = merged(first.shape, [x.strides for x in every], first.order)
        if not sizes:
            sizes, strides = [1], [[0] for _ in every]
        self.rank = len(sizes)
        if inner:
            largest = max(inner, key=lambda x: (not x.is_constant, x.distinct))
            rest = sorted(range(first.ndim, largest.ndim), key=lambda axis: -abs(largest.strides[axis]))
            more, steps = merged(largest.shape, [x.strides for x in inner], rest)
            steps = [[0] * len(more)] * len(views) + steps
            sizes, strides = sizes + more, [a + b for a, b in zip(strides, steps, strict=True)]
        self.sizes = sizes
        self.views = {
            x: View(x.buffer, tuple(sizes), tuple(own), x.offset)
            for x, own in zip(every, strides, strict=True)
        }

    def vector(self, lanes: int) -> list[int]:
        """How far one vector reaches along each axis. Short inner axes share it with the next."""
        extents = [1] * len(self.sizes)
        for axis in reversed(range(self.rank)):
            extents[axis] = min(self.sizes[axis], lanes)
            lanes //= extents[axis]
        return extents

    @contextlib.contextmanager
    def tiles(self, k: Kernel, extents: Ints) -> Iterator[list[Integer]]:
        """Loops over this thread's tiles of the outer axes, which give each one's first coordinates."""
        pairs = list(zip(extents, self.sizes, strict=True))[: self.rank]
        with k.grid([math.ceil(size / extent) for extent, size in pairs]) as steps:
            starts: list[Integer] = [tile_start(k, i, *pair) for i, pair in zip(steps, pairs, strict=True)]
            yield starts + [0] * (len(self.sizes) - self.rank)

    def lanes(self, k: Kernel, start: Sequence[Integer], extents: Ints) -> Lanes:
        """The vector that covers ``extents`` from ``start`` on."""
        long = [axis for axis, extent in enumerate(extents) if extent > 1]
        start = list(start)

        def locate(view: View) -> tuple[Index, Offsets]:
            view = self.views[view]
            steps = [[i * view.strides[axis] for i in range(extents[axis])] for axis in long]
            return view.index(start), list(map(sum, itertools.product(*steps)))

        return Lanes(k, math.prod(extents), locate)


def moved(start: Sequence[Integer], axis: int, by: Integer) -> list[Integer]:
    return [x + by if i == axis else x for i, x in enumerate(start)]
