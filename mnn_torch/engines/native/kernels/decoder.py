"""The rest of a language model's layer: norms, rotary embedding, sums, gates, and attention over a cache.

Each function returns calls and where they put the result, or None if the tensors do not fit its kernel.
"""

import math

import torch
from torch import Tensor

from ..code import functions
from ..code.calls import LARGEST_COUNT, Call, Routine, empty, kernel
from ..code.indices import Index, Integer, Symbol
from ..code.memory import Buffer
from ..code.target import host
from ..code.vectors import Variable, Vector

Planned = tuple[Call, Tensor] | None

_FUNCTIONS = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "mul_silu": lambda a, b: a * (b / (functions.exp(-b) + 1.0)),
    "silu": lambda a, b: a / (functions.exp(-a) + 1.0),
}
_LARGEST_HEAD = 512


def are_plain(*tensors: object) -> bool:
    return all(
        isinstance(x, Tensor)
        and x.dtype == torch.float32
        and x.is_cpu
        and x.is_contiguous()
        and 0 < x.numel() <= LARGEST_COUNT
        for x in tensors
    )


def elementwise(name: str, a: Tensor, b: Tensor) -> Planned:
    if not are_plain(a, b) or a.shape != b.shape or a.numel() < host().lanes:
        return None
    out = empty(*a.shape)
    return Call(kernel(_elementwise, name), [a, b, out, a.numel()]), out


def _elementwise(k: Routine, name: str) -> None:
    a, b, out, lanes = k.buffer(), k.buffer(), k.buffer(), k.target.lanes
    count = k.count(lanes)
    with k.share(k.tiles(count, lanes)) as tile:
        at = k.start(tile, count, lanes)
        k.store(_FUNCTIONS[name](k.load(a, at), k.load(b, at)), out, at)


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Planned:
    if not are_plain(x, gain) or x.shape[-1:] != gain.shape or not x.ndim or gain.numel() % host().lanes:
        return None
    out = empty(*x.shape)
    return Call(kernel(_rms_norm, gain.numel()), [x, gain, out, x.numel() // gain.numel(), epsilon]), out


def _rms_norm(k: Routine, width: int) -> None:
    x, gain, out, rows, epsilon = k.buffer(), k.buffer(), k.buffer(), k.count(), k.number()
    with k.share(rows) as row:
        factor = _inverse_rms(k, x, row * width, width, epsilon)
        with k.loop(width // k.target.lanes) as vector:
            at = vector * k.target.lanes
            k.store(k.load(x, row * width + at) * factor * k.load(gain, at), out, row * width + at)


def _inverse_rms(k: Routine, x: Buffer, first: Index, width: int, epsilon: Vector) -> Vector:
    squares = Variable(Vector.full(k, 0.0))
    with k.loop(width // k.target.lanes) as vector:
        part = k.load(x, first + vector * k.target.lanes)
        squares.set(part.fma(part, squares.get()))
    return 1.0 / (k.total(squares.get()) / float(width) + epsilon).intrinsic("sqrt")


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    heads: int,
    size: int,
    rotated: int,
    gain: Tensor | None,
    epsilon: float,
    bias: Tensor | None,
) -> Planned:
    """``ops.attention.rope``, with an RMS norm of each head if there is a ``gain``."""
    if not are_plain(x, cos, sin) or size % host().lanes or size > _LARGEST_HEAD or not 0 < rotated <= size:
        return None
    tokens = x.shape[0]
    if x.numel() != tokens * heads * size or min(cos.numel(), sin.numel()) < tokens * rotated:
        return None
    if not all(y is None or (are_plain(y) and y.shape == (size,)) for y in (gain, bias)):
        return None
    out = empty(1, tokens, heads, size)
    arguments = [x, cos, sin, gain, bias, out, tokens, heads, epsilon]
    return Call(kernel(_rope, size, rotated, gain is not None, bias is not None), arguments), out


def _rope(k: Routine, size: int, rotated: int, normalised: bool, biased: bool) -> None:
    x, cos, sin, gain, bias, out = (k.buffer() for _ in range(6))
    tokens, heads, epsilon = k.count(), k.count(), k.number()
    half = rotated // 2
    with k.share(tokens) as token, k.loop(heads) as head:
        first = (k.product(token, heads) + head) * size
        factor = _inverse_rms(k, x, first, size, epsilon) if normalised else None

        def read(start: int, lanes: int) -> Vector:
            part = k.load(x, first + start, lanes=lanes)
            part = part * factor.resized(lanes) * k.load(gain, start, lanes=lanes) if factor else part
            return part + k.load(bias, start, lanes=lanes) if biased else part

        for low, high, partner in (0, half, half), (half, rotated, -half), (rotated, size, 0):
            for start in range(low, high, k.target.lanes):
                y = read(start, lanes := min(k.target.lanes, high - start))
                if partner:
                    c, s = (k.load(table, token * rotated + start, lanes=lanes) for table in (cos, sin))
                    other = read(start + partner, lanes)
                    y = y * c + (-other if partner > 0 else other) * s
                k.store(y, out, first + start)


CACHE_SLOTS = slice(1, 4)
"""Where a row of :func:`append` or :func:`attend` has the keys, the values and the length of their past."""


def can_attend(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """For tensors of (1, tokens, heads, size)."""
    size = query.shape[-1]
    fits = key.shape == value.shape and key.shape[:2] == query.shape[:2] and key.shape[3] == size
    return are_plain(query, key, value) and fits and not size % host().lanes and size <= _LARGEST_HEAD


def append(keys: Tensor, values: Tensor, past: int, key: Tensor, value: Tensor) -> Call:
    """Copy (tokens, heads, size) to ``past`` in the cache."""
    assert keys.shape == values.shape and keys.shape[1:] == key.shape[1:] and past + len(key) <= len(keys)
    return Call(kernel(_append, math.prod(key.shape[1:])), [keys, values, past, key, value, len(key)])


def _append(k: Routine, width: int) -> None:
    keys, values, past, key, value, tokens = (
        k.buffer(),
        k.buffer(),
        k.count(),
        k.buffer(),
        k.buffer(),
        k.count(),
    )
    with k.share(tokens) as token, k.loop(width // k.target.lanes) as vector:
        at = token * width + vector * k.target.lanes
        for source, target in (key, keys), (value, values):
            k.store(k.load(source, at), target, past * width + at)


def attend(
    keys: Tensor, values: Tensor, past: int, query: Tensor, out: Tensor, window: int, scale: float
) -> Call:
    """Causal attention of (tokens, heads, size), whose own keys follow ``past`` others."""
    tokens, heads, size = query.shape
    assert keys.shape == values.shape and past + tokens <= len(keys) and out.numel() == query.numel()
    window = min(window or LARGEST_COUNT, LARGEST_COUNT)
    address = kernel(_attend, heads, keys.shape[1], size)
    return Call(address, [keys, values, past, query, out, tokens, window, scale])


def _attend(k: Routine, heads: int, key_heads: int, size: int) -> None:
    """A vector of keys at a time, with the softmax's maximum and sum carried along."""
    keys, values, past, query, out = k.buffer(), k.buffer(), k.count(), k.buffer(), k.buffer()
    tokens, window, scale = k.count(), k.count(1), k.number()
    lanes, width = k.target.lanes, key_heads * size
    starts, weights, zeros = range(0, size, lanes), k.local(lanes), Vector.full(k, 0.0)
    # Later tokens have more to do, so threads divide the heads.
    with k.share(tokens * heads) as item:
        head = _at_most(k, k.pure(f"udiv i64 {k.value(item)}, {k.value(tokens)}"), heads - 1)
        token = _at_most(k, k.value(item - k.product(head, tokens)), LARGEST_COUNT)
        seen = k.minimum(past + token + 1, window)
        first = _at_most(k, k.value(past + token + 1 - seen), LARGEST_COUNT)
        own, base = (
            (token * heads + head) * size,
            first * width + k.divmod(head, heads // key_heads)[0] * size,
        )
        q = [k.load(query, own + i) * scale for i in starts]
        highest, total = Variable(zeros.like(-math.inf)), Variable(zeros)
        sums = [Variable(zeros) for _ in starts]
        with k.loop(k.tiles(seen, lanes)) as tile:
            count = _at_most(k, k.value(seen - 1 - tile * lanes), lanes - 1) + 1
            start, dots = base + tile * (lanes * width), []
            for lane in range(lanes):
                at, dot = start + k.minimum(lane, count - 1) * width, zeros
                for i, part in zip(starts, q, strict=True):
                    dot = part.fma(k.load(keys, at + i), dot)
                dots.append(dot)
            used = Vector.of(k, range(lanes), torch.int32).compare("lt", _spread(k, count))
            scores = used.select(functions.fold(dots, lanes, Vector.__add__)[0], -math.inf)
            top = k.across(scores, Vector.at_least).at_least(highest.get())
            shrink, shares = functions.exp(highest.get() - top), used.select(functions.exp(scores - top), 0.0)
            highest.set(top)
            total.set(total.get().fma(shrink, shares))
            k.store(shares, weights, 0)
            for variable in sums:
                variable.set(variable.get() * shrink)
            with k.loop(count) as lane_index:
                share = k.load(weights, lane_index, [0])
                for i, variable in zip(starts, sums, strict=True):
                    variable.set(share.fma(k.load(values, start + lane_index * width + i), variable.get()))
        whole = k.total(total.get())
        for i, variable in zip(starts, sums, strict=True):
            k.store(variable.get() / whole, out, own + i)


def _at_most(k: Routine, name: str, high: int) -> Index:
    """A value that is known not to be negative, capped."""
    return k.minimum(Index.of(Symbol(name, 0, 2**62)), high)


def _spread(k: Routine, index: Integer) -> Vector:
    name = k.pure(f"bitcast i64 {k.value(index)} to <2 x i32>")
    return Vector(k, name, torch.int32, 2).shuffle([0] * k.target.lanes)
