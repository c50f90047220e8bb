"""A weighted sum of pixels along both axes of channels-last images of any size: a resize, or its gradient."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..code.calls import LARGEST_COUNT, Call, Routine, is_available, kernel, run_one
from ..code.indices import Index
from ..code.target import host
from ..code.vectors import Variable, Vector

Terms = tuple[Tensor, Tensor, Tensor]
"""Along one axis: each term's input, where each output's terms start, and the terms' weights."""

_MOST_VECTORS = 4


def fits(x: Tensor, sizes: Sequence[int]) -> bool:
    """Whether the kernel takes (N, C, H, W) to these sizes, and back."""
    largest = 4 * math.prod(x.shape[:2]) * math.prod(map(max, x.shape[2:], sizes))
    return (
        is_available() and x.dtype == torch.float32 and x.shape[1] >= host().lanes and largest < LARGEST_COUNT
    )


def blend(x: Tensor, down: Terms, across: Terms) -> Tensor:
    shape = *x.shape[:2], len(down[1]), len(across[1])
    assert fits(x, shape[2:])
    x = x.contiguous(memory_format=torch.channels_last)
    out = torch.empty(shape, dtype=x.dtype, device="cpu", memory_format=torch.channels_last)
    arguments: list[Tensor | int] = [x, out, *x.shape]
    for places, starts, weights in down, across:
        arguments += [places, starts, weights, len(places), len(starts)]
    run_one(Call(kernel(_blend, min(x.shape[1] // host().lanes, _MOST_VECTORS)), arguments), out.numel())
    return out


class _Axis:
    def __init__(self, k: Routine, inputs: Index) -> None:
        self.k, self.inputs = k, inputs
        self.places, self.starts, self.weights = k.buffer(torch.int64), k.buffer(torch.int64), k.buffer()
        self.terms, self.outputs = k.count(), k.count(1)

    def span(self, output: Index) -> tuple[Index, Index]:
        """Where an output's terms end and start."""
        k, last = self.k, self.outputs - 1
        following = k.whole(self.starts, k.minimum(output + 1, last))
        is_last = k.pure(f"icmp eq i64 {k.value(output)}, {k.value(last)}")
        end = k.pure(f"select i1 {is_last}, i64 {k.value(self.terms)}, i64 {k.value(following)}")
        return k.clamp(end, 0, LARGEST_COUNT), k.whole(self.starts, output)

    @contextlib.contextmanager
    def sum(self, span: tuple[Index, Index], totals: list[Variable]) -> Iterator[tuple[Index, list[Vector]]]:
        """A loop over the terms. The block gets the input's place, and lists the vectors to weigh."""
        with self.k.loop(*span) as term:
            vectors: list[Vector] = []
            yield self.k.minimum(self.k.whole(self.places, term), self.inputs - 1), vectors
            weight = self.k.load(self.weights, term, [0])
            for total, x in zip(totals, vectors, strict=True):
                total.set(x.fma(weight, total.get()))


def _blend(k: Routine, vectors: int) -> None:
    """Columns are summed first, as in MNN. A tile is so many vectors of one pixel's channels."""
    x, out, lanes = k.buffer(), k.buffer(), k.target.lanes
    images, channels, height, width = k.count(1), k.count(vectors * lanes), k.count(1), k.count(1)
    down, across = _Axis(k, height), _Axis(k, width)

    def zeros() -> list[Variable]:
        return [Variable(Vector.full(k, 0.0)) for _ in range(vectors)]

    with k.share(k.product(images, down.outputs)) as line:
        image, row = k.split(line, down.outputs)
        rows, tiles = down.span(row), k.tiles(channels, vectors * lanes)
        with k.loop(across.outputs) as column:
            columns = across.span(column)
            with k.loop(tiles) as tile:
                first = k.start(tile, channels, vectors * lanes)
                with down.sum(rows, totals := zeros()) as (source_row, terms):
                    start = k.product(k.product(image, height) + source_row, width)
                    with across.sum(columns, parts := zeros()) as (source_column, pixels):
                        at = k.product(start + source_column, channels) + first
                        pixels += [k.load(x, at + i * lanes) for i in range(vectors)]
                    terms += [part.get() for part in parts]
                at = k.product(k.product(line, across.outputs) + column, channels) + first
                for i, total in enumerate(totals):
                    k.store(total.get(), out, at + i * lanes)
