"""Scaled dot-product attention."""

import torch

from ....format.schema import AttentionParam, OpType
from ..builder import Builder
from ..registry import aten, emits
from ..values import Unsupported, Value, is_fixed
from .elementwise import add, mul
from .matrices import matmul
from .reduction import softmax

_HIDDEN = torch.finfo(torch.float32).min
_SWAP_HEADS = (0, 2, 1, 3)
_MANY_SCORES, _MOST_SCORES = 2**16, 2**22


@emits(aten.scaled_dot_product_attention.default)
def attention(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Value:
    if dropout:
        raise Unsupported("with dropout")
    if causal:
        rows = g.reshape(g.arange(q.shape[-2]), (q.shape[-2], 1))
        mask = g.binary("GREATER_EQUAL", rows, g.arange(k.shape[-2]))
    seen = None
    if mask is not None:
        mask = g.with_rank(mask, max(mask.rank, 2))
        # MNN's softmax gives NaN for a row of -inf, where torch's attention gives zeros.
        visible = mask if mask.dtype == torch.bool else g.binary("GREATER_EQUAL", mask, _HIDDEN)
        seen = None if causal else g.cast(g.reduce("MAXIMUM", visible, [mask.rank - 1]), q.dtype)
        mask = g.where(visible, g.value(0, q.dtype) if mask is visible else mask, _HIDDEN)
    default = q.shape[-1] ** -0.5
    if _fuses(q, k, v, mask) and not _is_quicker_apart(q):
        y = _fused(g, mul(g, q, (scale or default) / default), k, v, mask)
        if seen is not None:
            y = g.binary("MUL", y, g.permute(g.with_rank(seen, 4), _SWAP_HEADS))
        return g.permute(y, _SWAP_HEADS)
    if grouped:
        k, v = (_repeated(g, x, q.shape[-3]) for x in (k, v))
    keys = g.permute(k, [*range(k.rank - 2), k.rank - 1, k.rank - 2])
    scores = matmul(g, mul(g, q, default if scale is None else scale), keys)
    y = matmul(g, softmax(g, scores if mask is None else add(g, scores, mask), -1), v)
    return y if seen is None else g.binary("MUL", y, seen)


def _fuses(q: Value, k: Value, v: Value, mask: Value | None) -> bool:
    """MNN's op is right for one sample that attends to as many keys, under one mask for all heads."""
    if not torch.backends.cuda.flash_sdp_enabled():  # As under sdpa_kernel(SDPBackend.MATH).
        return False
    if not q.rank == k.rank == 4 or k.shape != v.shape or (q.shape[0], k.shape[0]) != (1, 1):
        return False
    same = q.shape[2:] == k.shape[2:] and q.shape[2] != 1 and is_fixed(q.shape[1], k.shape[1], q.shape[3])
    return same and q.shape[1] % k.shape[1] == 0 and (mask is None or all(n == 1 for n in mask.shape[:-2]))


def _is_quicker_apart(q: Value) -> bool:
    """MNN's op masks its scores one at a time, which takes a tenth longer, but it never holds them all."""
    return is_fixed(*q.shape) and _MANY_SCORES <= q.shape[1] * q.shape[2] ** 2 <= _MOST_SCORES


def _fused(g: Builder, q: Value, k: Value, v: Value, mask: Value | None) -> Value:
    """MNN's op. Its result has the heads after the positions."""
    _, heads, length, size = q.shape
    # Without a mask, MNN hides the future.
    mask = g.expand(mask or g.value(0, q.dtype), (1, 1, length, length))
    operands = [g.permute(x, _SWAP_HEADS) for x in (q, k, v)]
    like = Value((1, length, heads * size), q.dtype)
    y = g.op(OpType.Attention, AttentionParam(kv_cache=False), *operands, mask, like=like)
    return g.reshape(y, (1, length, heads, size))


def _repeated(g: Builder, x: Value, heads: int) -> Value:
    """Each head of keys or values, once for each head of queries that shares it."""
    *batch, own, length, size = x.shape
    spread = g.expand(g.reshape(x, (*batch, own, 1, length, size)), (*batch, own, heads // own, length, size))
    return g.reshape(spread, (*batch, heads, length, size))
