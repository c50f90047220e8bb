"""The gradients of bilinear samples, for pictures of any size. Roundings pass them straight through."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....ops.image.pixels import mnn_sum
from ..code.calls import Call, Routine, kernel
from ..code.indices import Index
from ..code.memory import Buffer
from ..code.vectors import Vector
from .warp import Form, Job, describe, rounded


def gradients(
    x: Tensor,
    tables: Sequence[Tensor],
    numbers: Tensor,
    gradient: Tensor,
    picks: tuple[int, ...],
    results: Sequence[Tensor | None],
) -> Call:
    """``results`` are those that are wanted of: zeros stored like ``x``, and (N, h, w) for each of u, v."""
    form, arguments = describe(x, tables, numbers, gradient, picks)
    wanted = tuple(result is not None for result in results)
    return Call(kernel(_gradients, form, wanted), [*arguments, *results])


def _gradients(k: Routine, form: Form, wanted: tuple[bool, ...]) -> None:
    job, lanes = Job(k, form, k), k.target.lanes
    of_pixels, *of_points = k.buffer(), k.buffer(), k.buffer()
    # Rows of one picture add to the same pixels, so one thread has them all.
    rows = job.rows if wanted[0] else Index(1)
    with k.share(job.images if wanted[0] else k.product(job.images, job.rows)) as item, k.loop(rows) as part:
        image, row = (item, part) if wanted[0] else k.split(item, job.rows)
        with k.loop(job.tiles) as tile:
            column = k.start(tile, job.columns, lanes)
            u, v, inside = job.points(image, row, column)
            across, down = job.taps(u, 1), job.taps(v, 0)
            places = job.places(down[:2], across[:2])
            taps = [job.read(image, at) for at in places]
            of_levels = {c: Vector.full(k, 0.0) for c in form.picks}
            for number, c in enumerate(form.picks):
                of_levels[c] += k.load(*job.output(image, number, row, column)) * job.normals[number]
            a, b, slopes = across.fraction, down.fraction, [Vector.full(k, 0.0)] * 2
            for c, gradient in of_levels.items():
                top_left, top_right, low_left, low_right = pixels = [tap[c] for tap in taps]
                level = rounded(mnn_sum(*pixels, a, b))
                passes = level.compare("ge", 0) & level.compare("le", 255)
                of_levels[c] = gradient = (passes & inside if inside else passes).select(gradient, 0)
                top, low = top_right - top_left, low_right - low_left
                slopes[0] = gradient.fma(b.fma(low - top, top), slopes[0])
                slopes[1] = gradient.fma(a.fma(low, low_left) - a.fma(top, top_left), slopes[1])
            at = k.product(k.product(image, job.rows) + row, job.columns) + column
            for buffer, slope, axis, needed in zip(
                of_points, slopes, (across, down), wanted[1:], strict=True
            ):
                if needed:
                    k.store(axis.sloped.select(slope, 0), buffer, at)
            if wanted[0]:
                weights = [p * q for p in (1 - b, b) for q in (1 - a, a)]
                # The last tile overlaps the one before it, whose lanes have been added.
                repeated = k.clamp(k.value(tile * lanes - column), 0, lanes)
                _scatter(k, job, of_pixels, image, places, weights, of_levels, repeated)


def _scatter(
    k: Routine,
    job: Job,
    of_pixels: Buffer,
    image: Index,
    places: list[Vector],
    weights: list[Vector],
    of_levels: dict[int, Vector],
    first_lane: Index,
) -> None:
    """Add each tap's share to its pixel. Lanes may meet at one pixel, so they go one by one."""
    lanes = k.target.lanes
    kept = k.local(lanes * len(places), torch.int32), k.local(lanes * (len(weights) + len(of_levels)))
    for buffer, vectors in zip(kept, (places, [*weights, *of_levels.values()]), strict=True):
        for i, x in enumerate(vectors):
            k.store(x, buffer, i * lanes)
    start = k.product(image, job.area) * job.form.channels
    with k.loop(lanes, first_lane) as lane:
        numbers = [k.load(kept[1], lane + i * lanes, [0], 1) for i in range(len(weights) + len(of_levels))]
        for i, weight in enumerate(numbers[: len(weights)]):
            place = k.whole(kept[0], lane + i * lanes)
            for c, gradient in zip(of_levels, numbers[len(weights) :], strict=True):
                at = start + job.channel(c) + place
                k.store(weight.fma(gradient, k.load(of_pixels, at, [0], 1)), of_pixels, at)
