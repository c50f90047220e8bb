"""Evenly spaced and pseudo-random numbers.

MNN restarts its generator on every call, so a random op always gives the same numbers. These are the numbers
of its Linux builds; see ``source/backend/cpu/CPURandomUniform.cpp``.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..support.sizes import maximum
from .reduction import widen

_MULTIPLIER, _MODULUS = 16807, 2**31 - 1
_BLOCK_BITS = 10


def linear_space(start: Tensor, stop: Tensor, count: int) -> Tensor:
    """``count`` evenly spaced numbers, both ends included."""
    first, last = widen(start).reshape(()), widen(stop).reshape(())
    steps, gaps = torch.arange(count, device=start.device), maximum(count - 1, 1)
    return torch.where(steps == gaps, last, first + steps * ((last - first) / gaps)).to(start.dtype)


def random_uniform(
    like: Tensor,
    shape: Sequence[int],
    low: float,
    high: float,
    seeded: bool,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """MNN's uniform numbers in [low, high), on the device of ``like`` and by default in its dtype."""
    draws = _unit_draws(like, math.prod(shape), seeded)
    return (draws * (high - low) + low).to(dtype or like.dtype).reshape(shape)


def random_normal(like: Tensor, shape: Sequence[int], mean: float, deviation: float, seeded: bool) -> Tensor:
    """MNN's normal numbers, by Marsaglia's polar method, on the device and in the dtype of ``like``."""
    count = math.prod(shape)
    # A point gives two numbers if it falls in the unit circle, as 79% do. This many are always enough.
    tries = count * 3 // 4 + 32
    points = _unit_draws(like, 2 * tries, seeded).reshape(tries, 2) * 2 - 1
    radius = points.square().sum(1, keepdim=True)
    inside = (radius <= 1) & (radius > 0)
    pairs = torch.where(inside, points.flip(1) * (-2 * radius.log() / radius).sqrt(), 0)
    places = (inside.cumsum(0) - 1).clamp(min=0).expand(tries, 2)
    packed = torch.zeros_like(pairs).scatter_add(0, places, pairs).reshape(-1)
    draws = packed.index_select(0, torch.arange(count, device=like.device))
    return (draws * deviation + mean).to(like.dtype).reshape(shape)


def _unit_draws(like: Tensor, count: int, seeded: bool) -> Tensor:
    """Float32 in [0, 1): for any seed a Mersenne Twister at seed 1, and for none Park and Miller's."""
    if seeded and like.is_meta:
        return like.new_empty(count, dtype=torch.float32)
    if seeded:
        words = np.random.RandomState(1).randint(2**32, size=count, dtype=np.uint32)
        draws = torch.from_numpy(words.astype(np.float32)).to(like.device) / 2**32
    else:
        # The nth state is a power of the multiplier, found as the product of two short tables.
        block = 2**_BLOCK_BITS
        n = torch.arange(1, count + 1, device=like.device)
        fine = _powers(_MULTIPLIER, block, _BLOCK_BITS, like)
        coarse = _powers(_MULTIPLIER**block % _MODULUS, count // block + 2, 32 - _BLOCK_BITS, like)
        draws = (coarse[n // block] * fine[n % block] % _MODULUS - 1).float() / 2**31
    return draws.clamp(max=1 - 2**-24)


def _powers(base: int, count: int, bits: int, like: Tensor) -> Tensor:
    exponents = torch.arange(count, device=like.device)
    result = torch.ones_like(exponents)
    for _ in range(bits):
        result = torch.where(exponents % 2 == 1, result * base % _MODULUS, result)
        exponents, base = exponents // 2, base * base % _MODULUS
    return result
