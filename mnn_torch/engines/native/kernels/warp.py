"""Reading pictures at ImageProcess's sample points, with its roundings. Lanes are columns of the output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....ops.image.colour import Channels
from ....ops.image.pixels import mnn_sum
from ....ops.image.points import SamplePoints
from ....ops.image.rounding import ALMOST_HALF
from ..code.calls import LARGEST_COUNT, Call, Known, Routine, kernel
from ..code.indices import Index
from ..code.memory import Buffer, Kernel
from ..code.target import Target
from ..code.vectors import Vector
from ..plan.views import View
from .step import Step

Strided = Tensor | View

_LONGEST_SIDE = 2**24  # Past this, float32 cannot name the last pixel.
_WORD = 4


class Form(NamedTuple):
    """What a kernel is compiled for."""

    dtype: torch.dtype
    channels: int
    interleaved: bool
    picks: tuple[int, ...]
    step: int
    """From one column of the output, or of its gradient, to the next."""
    level_rows: bool
    """Whether all of an output row is read at one ``v``."""
    padded: bool


def fits(x: Tensor, points: SamplePoints, target: Target) -> bool:
    """Whether the kernels take these (N, C, H, W) pictures."""
    (count, *picture), width = x.shape, points.u.shape[2]
    sizes = count, math.prod(picture), math.prod(picture) - _WORD + 1, points.v.shape[1] * width
    wide = width >= target.lanes and max(picture) <= _LONGEST_SIDE
    return wide and all(0 < size < LARGEST_COUNT for size in sizes)


def numbers_of(fill: int, channels: Channels) -> Tensor:
    """The padding, the means and the normals, in the order in which the kernels read them."""
    return torch.tensor([fill, *channels.mean, *channels.normal], dtype=torch.float32, device="cpu")


def sample(
    x: Tensor, tables: Sequence[Tensor], numbers: Tensor, out: Tensor, picks: tuple[int, ...], bilinear: bool
) -> Call:
    """The call that does a :class:`Warp`'s work on tensors of any size."""
    form, arguments = describe(x, tables, numbers, out, picks)
    return Call(kernel(_sample, form, bilinear), arguments)


@dataclass(eq=False)
class Warp(Step):
    """(N, c, h, w) from (N, C, H, W) pictures, each of them dense.

    ``tables`` are ``u``, ``v`` and perhaps which pixels are inside, each (N, h, w) with neighbours along a
    row. ``numbers`` comes from :func:`numbers_of`.
    """

    x: View
    tables: list[View]
    numbers: View
    out: View
    picks: tuple[int, ...]
    bilinear: bool

    def fixed(self) -> set[Buffer]:
        return {view.buffer for view in self.reads()}

    def cycles(self, target: Target) -> float:
        return self.out.size * (1 + self.bilinear)

    def emit(self, k: Kernel) -> None:
        form, arguments = describe(self.x, self.tables, self.numbers, self.out, self.picks)
        _sample(k, form, self.bilinear, Known(iter(arguments)))


def describe(
    x: Strided, tables: Sequence[Strided], numbers: Strided, out: Strided, picks: tuple[int, ...]
) -> tuple[Form, list[Any]]:
    """A kernel's form, and its arguments in the order in which :class:`Job` takes them."""

    def strides(item: Strided) -> Sequence[int]:
        return item.strides if isinstance(item, View) else item.stride()

    def table(item: Strided, axes: int) -> list[Any]:
        return [item, item.offset if isinstance(item, View) else 0, *strides(item)[:axes]]

    shape, interleaved = (x.shape[0], *out.shape[2:]), x.shape[1] > 1 and strides(x)[1] == 1
    assert is_dense(x.shape, strides(x)) and x.dtype in (torch.uint8, torch.float32)
    assert tuple(out.shape[:2]) == (x.shape[0], len(picks)) and max(picks) < x.shape[1]
    assert out.dtype == numbers.dtype == torch.float32 and tuple(numbers.shape) == (1 + 2 * len(picks),)
    arguments = [*table(x, 1), *x.shape[2:], *shape, *table(out, 3), numbers]
    for i, item in enumerate(tables):
        assert item.dtype == (torch.bool if i == 2 else torch.float32) and tuple(item.shape) == shape
        assert strides(item)[2] == 1 or (i, strides(item)[2]) == (1, 0)
        arguments += table(item, 2)
    level_rows, padded = not strides(tables[1])[2], len(tables) == 3
    return Form(x.dtype, x.shape[1], interleaved, picks, strides(out)[3], level_rows, padded), arguments


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each picture is stored as planes or interleaved, with no gaps."""
    _, channels, height, width = shape
    return any(
        all(size == 1 or a == b for size, a, b in zip(shape[1:], strides[1:], wanted, strict=True))
        for wanted in ((height * width, width, 1), (1, width * channels, channels))
    )


class _Table:
    """A tensor, and the strides of its first axes."""

    def __init__(self, k: Kernel, given: Routine | Known, dtype: torch.dtype, axes: int) -> None:
        self.k, self.buffer, self.offset = k, given.buffer(dtype), given.count()
        self.strides = [given.count() for _ in range(axes)]

    def at(self, *coordinates: Index) -> Index:
        return sum(map(self.k.product, coordinates, self.strides), self.offset)


class _Taps(NamedTuple):
    """Along one axis: the pixels on either side, the second's weight, and where the level has a slope."""

    first: Vector
    second: Vector
    fraction: Vector
    sloped: Vector


class Job:
    """What is read and written at a tile of the output. ``given`` hands out what ``describe`` lists."""

    def __init__(self, k: Kernel, form: Form, given: Routine | Known) -> None:
        self.k, self.form = k, form
        self.pixels, self.source = _Table(k, given, form.dtype, 1), (given.count(1), given.count(1))
        self.images, self.rows, self.columns = given.count(1), given.count(1), given.count(k.target.lanes)
        self.out, numbers = _Table(k, given, torch.float32, 3), given.buffer()
        self.u, self.v = _Table(k, given, torch.float32, 2), _Table(k, given, torch.float32, 2)
        self.inside = _Table(k, given, torch.bool, 2) if form.padded else None
        self.fill, *rest = [k.load(numbers, i, [0]) for i in range(1 + 2 * len(form.picks))]
        self.means, self.normals = rest[: len(form.picks)], rest[len(form.picks) :]
        self.area, self.tiles = k.product(*self.source), k.tiles(self.columns, k.target.lanes)

    def points(self, image: Index, row: Index, column: Index) -> tuple[Vector, Vector, Vector | None]:
        k, inside = self.k, self.inside
        u, at = k.load(self.u.buffer, self.u.at(image, row) + column), self.v.at(image, row)
        v = k.load(self.v.buffer, at, [0]) if self.form.level_rows else k.load(self.v.buffer, at + column)
        return u, v, k.load(inside.buffer, inside.at(image, row) + column) if inside else None

    def taps(self, position: Vector, axis: int) -> _Taps:
        """Whatever the position, even NaN, both pixels exist."""
        last = self.k.spread(self.source[axis] - 1)
        kept = position.at_least(0).at_most(last.to(torch.float32))
        first = kept.compare("eq", kept).select(kept, 0).to(torch.int32)
        fraction = kept - first.to(torch.float32)
        return _Taps(first, (first + 1).at_most(last), fraction, kept.compare("eq", position))

    def places(self, rows: Sequence[Vector], columns: Sequence[Vector]) -> list[Vector]:
        """How far into a picture's first channel each pairing lies, row by row."""
        step = self.form.channels if self.form.interleaved else 1
        return [(row * self.k.spread(self.source[1]) + column) * step for row in rows for column in columns]

    def channel(self, number: int) -> Index:
        return Index(number) if self.form.interleaved else self.area * number

    def read(self, image: Index, place: Vector) -> dict[int, Vector]:
        """The channels that are picked, as floats."""
        k, form, pixels, start = self.k, self.form, self.pixels.buffer, self.pixels.at(image)
        size, found = self.area * form.channels, {}
        words: dict[str, Vector] = {}
        for c in form.picks:
            if form.dtype == torch.float32:
                found[c] = k.take(pixels, start, place + k.spread(self.channel(c)), size - 1, form.dtype)
                continue
            # Processors gather words and no bytes. A word holds all of an interleaved pixel.
            at = place if form.interleaved else place + k.spread(self.channel(c))
            if at.name not in words:
                last = k.clamp(k.value(size - _WORD), 0, min(size.high - _WORD, LARGEST_COUNT))
                past = (at - k.spread(last)).at_least(0)
                words[at.name] = k.take(pixels, start, at, last, torch.int32) >> (past << 3)
            found[c] = ((words[at.name] >> 8 * c * form.interleaved) & 255).to(torch.float32)
        return found

    def output(self, image: Index, number: int, row: Index, column: Index) -> tuple[Buffer, Index, range]:
        step = self.form.step
        at = self.out.at(image, Index(number), row) + column * step
        return self.out.buffer, at, range(0, self.k.target.lanes * step, step)


def rounded(x: Vector) -> Vector:
    return (x + ALMOST_HALF).intrinsic("floor")


def _sample(k: Any, form: Form, bilinear: bool, given: Known | None = None) -> None:
    job = Job(k, form, given or k)
    with k.share(k.product(job.images, job.rows)) as line:
        image, row = k.split(line, job.rows)
        with k.loop(job.tiles) as tile:
            column = k.start(tile, job.columns, k.target.lanes)
            u, v, inside = job.points(image, row, column)
            across, down = (job.taps(x if bilinear else rounded(x), axis) for x, axis in ((u, 1), (v, 0)))
            taps = [job.read(image, at) for at in job.places(down[: 1 + bilinear], across[: 1 + bilinear])]
            for number, c in enumerate(form.picks):
                pixels = [tap[c] for tap in taps]
                level = rounded(mnn_sum(*pixels, across.fraction, down.fraction) if bilinear else pixels[0])
                level = level.at_least(0).at_most(255) if form.dtype == torch.float32 else level
                level = inside.select(level, job.fill) if inside else level
                result = (level - job.means[number]) * job.normals[number]
                k.store(result, *job.output(image, number, row, column))
