"""Products with weights of 2, 4, 8 or 16 bits, read where the file has them, in float32 throughout.

A row is read as 32-bit words. For a few tokens the memory's speed is the limit, so the codes are never
written out: the token is laid out to match them. For many, a panel of rows is decoded once for all.
"""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from ..code.calls import Call, Routine, empty, kernel
from ..code.functions import fold
from ..code.indices import Index, Integer
from ..code.memory import Buffer
from ..code.target import Target, host
from ..code.vectors import Variable, Vector

_ROWS = 4
"""That share each load of the token."""
_PANEL_VECTORS = 3
_AHEAD = 4096
"""Bytes to prefetch by. The processor's own prefetcher stops at the end of a page."""
_MOST_COLUMNS = 2**15
"""A token goes on the stack."""


class Encoding(Protocol):
    """A weight is ``(code - zero) * scale + offset``, with the first code in a byte's highest bits."""

    @property
    def columns(self) -> int: ...
    @property
    def bits(self) -> int: ...
    @property
    def block(self) -> int: ...
    @property
    def zero(self) -> int: ...
    @property
    def offsets(self) -> bool: ...
    @property
    def floats(self) -> torch.dtype: ...
    @property
    def code_bytes(self) -> int: ...
    @property
    def scale_bytes(self) -> int: ...


def product(
    e: Encoding, codes: Tensor, scales: Tensor, bias: Tensor | None, x: Tensor, threads: int
) -> tuple[Call, Tensor] | None:
    """A call that computes ``x @ weights.T + bias``, and where it puts that. None if no kernel fits."""
    target, rows, tokens = host(), codes.shape[0], x.numel() // e.columns
    given = (codes, scales, x) if bias is None else (codes, scales, x, bias)
    if (
        not _fits(e, target)
        or rows < _ROWS
        or not tokens
        or not all(y.is_cpu and y.is_contiguous() for y in given)
    ):
        return None
    shapes = codes.shape[1:], scales.shape, x.shape[-1:], (rows,) if bias is None else bias.shape
    if shapes != ((e.code_bytes,), (rows, e.scale_bytes), (e.columns,), (rows,)):
        return None
    if any(y.dtype != torch.float32 for y in given[2:]):
        return None
    out, width = empty(*x.shape[:-1], rows), _PANEL_VECTORS * target.lanes
    arguments = [codes, scales, bias, x, out, rows, tokens]
    if tokens < _tile_tokens(target) or rows < width:
        return Call(kernel(_few_tokens, e, bias is not None), arguments), out
    scratch = empty(threads * _scratch_size(e, width))
    return Call(kernel(_many_tokens, e, bias is not None), [*arguments, scratch]), out


def _fits(e: Encoding, target: Target) -> bool:
    if e.bits not in (2, 4, 8, 16) or e.code_bytes % 4 or e.columns > _MOST_COLUMNS:
        return False
    if e.bits == 16:
        return e.floats == torch.float16
    span = target.lanes * 32 // e.bits
    return e.block * e.bits % 32 == 0 and (e.block == e.columns or e.block % span == 0 or span % e.block == 0)


def _tile_tokens(target: Target) -> int:
    return 8 if target.registers >= 32 else 4


def _scratch_size(e: Encoding, width: int) -> int:
    """A panel's weights, its words and its scales, and room to align them."""
    return (e.columns + e.code_bytes // 4 + 2 * (e.block and e.columns // e.block)) * width + 16


def _column(e: Encoding, field: int) -> int:
    """Which of a word's weights is in its ``field``, counting from the lowest bits."""
    return field ^ (max(8 // e.bits, 1) - 1)


def _half(x: Vector) -> Vector:
    halves = x.code.pure(f"bitcast {x.kind} {x.name} to <{x.lanes} x half>")
    name = x.code.pure(f"fpext <{x.lanes} x half> {halves} to <{x.lanes} x float>")
    return Vector(x.code, name, torch.float32, x.lanes)


def _field(e: Encoding, words: Vector, field: int) -> tuple[Vector, float]:
    """A field of each word as a float, and what to multiply that by: masking in place saves a shift."""
    shift, mask = field * e.bits, (1 << e.bits) - 1
    if e.bits == 16:
        return _half((words >> shift).to(torch.int16)), 1.0
    if shift + e.bits == 32:
        return words.operate("lshr", shift).to(torch.float32), 1.0
    return (words & (mask << shift)).to(torch.float32), 2.0**-shift


def _scales(k: Routine, e: Encoding, scales: Buffer, row: Index, block: Integer, blocks: int) -> Vector:
    """The numbers of some blocks of a row, as they are stored."""
    size = (1 + e.offsets) * e.floats.itemsize
    data = k.load(scales, row * e.scale_bytes + block * size, lanes=blocks * size)
    return data.view(torch.float32) if e.floats == torch.float32 else _half(data.view(torch.int16))


def _runs(k: Routine, count: int, size: int) -> Iterator[tuple[Index, int]]:
    """A loop over runs of ``size`` items, then once more for the rest: each run's number and length."""
    if count >= size:
        with k.loop(count // size) as run:
            yield run, size
    if count % size:
        yield Index(count // size), count % size


def _operands(k: Routine) -> list[Buffer]:
    """The codes and scales as bytes, then the bias, the input and the output."""
    return [k.buffer(torch.uint8), k.buffer(torch.uint8), k.buffer(), k.buffer(), k.buffer()]


def _few_tokens(k: Routine, e: Encoding, biased: bool) -> None:
    codes, scales, bias, x, out = _operands(k)
    rows, tokens = k.count(_ROWS), k.count(1)
    lanes, fields, words = k.target.lanes, 32 // e.bits, e.code_bytes // 4
    span, stride = lanes * fields, lanes * (fields + 2)
    laid = k.local(-(-words // lanes) * stride)
    zeros = Vector.full(k, 0.0)
    with k.loop(tokens) as token:
        # For each vector of words: the token's elements for each field, their sum, and minus zero times that.
        for run, used in _runs(k, words, lanes):
            total, inside = zeros, Vector.of(k, [lane < used for lane in range(lanes)], torch.bool)
            for field in range(fields):
                first = token * e.columns + run * span + _column(e, field)
                part = inside.select(k.load(x, first, range(0, used * fields, fields)), 0.0)
                k.store(
                    part * _field(e, zeros.view(torch.int32), field)[1], laid, run * stride + field * lanes
                )
                total += part
            k.store(total, laid, run * stride + span)
            k.store(total * -float(e.zero), laid, run * stride + span + lanes)
        with k.share(k.tiles(rows, _ROWS)) as tile:
            first, sums = k.start(tile, rows, _ROWS), [Variable(zeros) for _ in range(_ROWS)]
            for run, used in _runs(k, words, lanes):
                parts = [k.load(laid, run * stride + i * lanes) for i in range(fields + 2)]
                for row, variable in enumerate(sums):
                    at = (first + row) * e.code_bytes + run * (4 * lanes)
                    k.prefetch(codes, at + max(_AHEAD, _ROWS * e.code_bytes))
                    vector = k.load(codes, at, range(4 * used), 4 * lanes).view(torch.int32)
                    if used < lanes and e.bits == 16:  # What lies in the other lanes may be a NaN.
                        vector &= Vector.of(k, [-(lane < used) for lane in range(lanes)], torch.int32)
                    dot = parts[-1]
                    for field in range(fields):
                        dot = _field(e, vector, field)[0].fma(parts[field], dot)
                    variable.set(
                        _scaled(k, e, scales, first + row, run, used, dot, parts[-2], variable.get())
                    )
            result = fold([variable.get() for variable in sums], lanes, Vector.__add__)[0].resized(_ROWS)
            result = result + k.load(bias, first, lanes=_ROWS) if biased else result
            k.store(result, out, k.product(token, rows) + first)


def _scaled(
    k: Routine,
    e: Encoding,
    scales: Buffer,
    row: Index,
    run: Index,
    used: int,
    dot: Vector,
    x: Vector,
    total: Vector,
) -> Vector:
    """``total + dot * scale + x * offset``, with the numbers of each lane's own block."""
    if e.bits == 16:
        return total + dot
    fields, lanes = 32 // e.bits, k.target.lanes
    blocks = [min(lane, used - 1) * fields // e.block for lane in range(lanes)]
    if e.block == e.columns:
        first = Index(0)
    else:
        span = lanes * fields
        first = run * (span // e.block) if span >= e.block else k.divmod(run, e.block // span)[0]
    numbers = _scales(k, e, scales, row, first, blocks[-1] + 1)
    if e.offsets:
        total = x.fma(numbers.shuffle([2 * block for block in blocks]), total)
    return dot.fma(numbers.shuffle([block * (1 + e.offsets) + e.offsets for block in blocks]), total)


def _many_tokens(k: Routine, e: Encoding, biased: bool) -> None:
    codes, scales, bias, x, out = _operands(k)
    lanes, height = k.target.lanes, _tile_tokens(k.target)
    width = _PANEL_VECTORS * lanes
    rows, tokens, scratch = k.count(width), k.count(height), k.buffer()
    panel = k.aligned(scratch, k.thread * _scratch_size(e, width))
    starts = range(0, width, lanes)
    with k.share(k.tiles(rows, width)) as number:
        first = k.start(number, rows, width)
        _decode_panel(k, e, codes, scales, first, panel, width)
        with k.loop(k.tiles(tokens, height)) as tile:
            token = k.start(tile, tokens, height)
            initial = [k.load(bias, first + i) if biased else Vector.full(k, 0.0) for i in starts]
            sums = [[Variable(vector) for vector in initial] for _ in range(height)]
            with k.loop(e.columns // 2) as pair:
                for column in pair * 2, pair * 2 + 1:
                    weights = [k.load(panel, column * width + i) for i in starts]
                    for t, variables in enumerate(sums):
                        element = k.load(x, (token + t) * e.columns + column, [0])
                        for variable, vector in zip(variables, weights, strict=True):
                            variable.set(element.fma(vector, variable.get()))
            for t, variables in enumerate(sums):
                for i, variable in zip(starts, variables, strict=True):
                    k.store(variable.get(), out, k.product(token + t, rows) + first + i)


def _decode_panel(
    k: Routine, e: Encoding, codes: Buffer, scales: Buffer, first: Index, panel: Buffer, width: int
) -> None:
    """Write ``width`` rows as floats, a column after another. Their words and scales are turned first."""
    lanes, fields, words = k.target.lanes, 32 // e.bits, e.code_bytes // 4
    blocks = e.block and e.columns // e.block
    turned, numbers = e.columns * width, (e.columns + words) * width
    with k.loop(width) as row:
        for run, used in _runs(k, words, 4):
            at = (first + row) * e.code_bytes + run * 16
            k.prefetch(codes, at + width * e.code_bytes)
            vector = k.load(codes, at, lanes=4 * used).view(torch.float32)
            for lane in range(used):
                k.store(vector.shuffle([lane]), panel, turned + (run * 4 + lane) * width + row)
        if blocks:
            with k.loop(blocks) as block:
                vector = _scales(k, e, scales, first + row, block, 1)
                for lane in range(vector.lanes):
                    k.store(vector.shuffle([lane]), panel, numbers + (block * 2 + lane) * width + row)
    with k.loop(words) as word, k.loop(width // lanes) as group:
        at = group * lanes
        vector = k.load(panel, turned + word * width + at).view(torch.int32)
        if blocks:
            own = numbers + k.divmod(word, e.block // fields)[0] * (2 * width) + at
            offset, scale = k.load(panel, own), k.load(panel, own + e.offsets * width)
        for field in range(fields):
            weights, factor = _field(e, vector, field)
            if blocks:
                weights = weights.fma(factor, -float(e.zero))
                weights = weights.fma(scale, offset) if e.offsets else weights * scale
            k.store(weights, panel, (word * fields + _column(e, field)) * width + at)
