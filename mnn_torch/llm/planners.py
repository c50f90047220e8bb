"""Which native kernel stands for which node of a language model's graph."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..engines.native.code import calls
from ..engines.native.kernels import decoder
from ..ops.attention import rope
from ..ops.elementwise import mul_silu
from .cache import Step
from .layers import PackedLinear
from .mixing import CachedAttention
from .snapshots import is_watched

_ELEMENTWISE: dict[Any, str] = {
    **dict.fromkeys((torch.add, operator.add), "add"),
    **dict.fromkeys((torch.mul, operator.mul), "mul"),
    mul_silu: "mul_silu",
    F.silu: "silu",
}
_LONGEST_PROMPT = 1024
"""Past this, torch's blocked attention makes better use of the caches."""


def planner_for(target: Any) -> Callable[..., Any] | None:
    """A function of the thread count and the node's arguments that gives calls and their result, or None."""
    if isinstance(target, nn.Module):
        kinds: dict[type, Any] = {PackedLinear: _linear, nn.RMSNorm: _norm, CachedAttention: _attention}
        return (
            partial(kinds[type(target)], target) if type(target) in kinds and not is_watched(target) else None
        )
    if name := _ELEMENTWISE.get(target):
        return lambda threads, *x: (
            decoder.elementwise(name, x[0], x[-1]) if len(x) == 1 + (name != "silu") else None
        )
    return _rope if target is rope else None


def _linear(layer: PackedLinear, threads: int, x: Tensor) -> Any:
    return layer.matrix and layer.matrix.plan(x, layer.bias, threads)


def _norm(layer: nn.RMSNorm, threads: int, x: Tensor) -> Any:
    return None if layer.eps is None else decoder.rms_norm(x, layer.weight, float(layer.eps))


def _rope(
    threads: int, x: Tensor, cos: Tensor, sin: Tensor, heads: int, size: int, rotated: int, norm: Any
) -> Any:
    gain, bias, epsilon, rms = norm or (None, None, 0.0, True)
    return decoder.rope(x, cos, sin, heads, size, rotated, gain, float(epsilon), bias) if rms else None


def _attention(layer: CachedAttention, threads: int, step: Step, *inputs: Any) -> Any:
    query, key, value, mask, sinks = inputs
    special = mask is not None or sinks is not None or layer.is_shared or layer.source != layer.slot
    if special or max(step.lengths) > _LONGEST_PROMPT or not decoder.can_attend(query, key, value):
        return None
    out, made = calls.empty(query.shape[1], query.shape[2] * query.shape[3]), []
    scale = float(layer.scale or query.shape[3] ** -0.5)
    pieces = (x.split(step.lengths) for x in (query[0], key[0], value[0], out))
    for memory, q, k, v, y in zip(step.memories, *pieces, strict=True):
        past = len(memory.columns)
        if step.caching:
            keys, values = memory.reserve(layer.slot, k, v)
            made.append(decoder.append(keys, values, past, k, v))
            k, v = keys, values
        made.append(decoder.attend(k, v, past, q, y, layer.window, scale))
    return *made, out
