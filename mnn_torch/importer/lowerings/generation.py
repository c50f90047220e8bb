"""Evenly spaced and pseudo-random numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...format.schema import OpType, RandomUniform
from ...ops import generation as ops
from .. import probe
from ..builder import Builder
from ..registry import lowers
from ..specs import dtype_of
from ..values import Value


@lowers(OpType.LinSpace)
def linear_space(b: Builder, p: object, start: Value, stop: Value, count: Value) -> Value:
    return b.call(ops.linear_space, start, stop, b.ints(count)[0])


@lowers(OpType.RandomUniform, OpType.RandomNormal)
def random(b: Builder, p: RandomUniform, shape: Value, *_: Value) -> Value:
    args = b.anchor, b.ints(shape), p.low, p.high, bool(p.seed or p.seed2)
    if b.op.type == OpType.RandomNormal:
        return b.call(ops.random_normal, *args, probe=_probe_random)
    if not p.low <= p.high:
        raise ValueError(f"cannot draw numbers from {p.low} up to {p.high}")
    dtype = dtype_of(p.type)
    return b.call(
        ops.random_uniform, *args, dtype=None if dtype.is_floating_point else dtype, probe=_probe_random
    )


def _probe_random(like: Tensor, shape: Sequence[int], *_: Any, dtype: torch.dtype | None = None) -> Tensor:
    return probe.meta(shape, dtype or like.dtype)
