"""Softmax attention, its cache of keys and values, and rotary position embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...support.internals import in_transform
from ...support.tracing import holds, known
from ..reduction import widen
from ..state import Stateful

Norm = tuple[Tensor, Tensor | None, float, bool]
"""A normalisation of each head: gain, bias, epsilon, and whether it is RMS."""


class KVCache(Stateful):
    """Puts the keys and values (N, length, heads, size) of earlier calls before those of this one."""

    def forward(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self.state is None:
            if self.carrying:
                self.remember(key.clone(), value.clone())  # The caller may reuse its buffers.
            return key, value
        key, value = torch.cat([self.state[0], key], 1), torch.cat([self.state[1], value], 1)
        self.remember(key, value)
        return key, value


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Grouped-query attention from (N, length, heads, size) to (N, length, heads * size).

    A float ``mask`` is added to the scores, and an integer one is nonzero where a key is visible. One that
    is as wide as the queries leaves earlier keys visible, and a scalar zero means ``causal``. ``sinks`` is
    one more score for each head, with a value of zero. See ``source/backend/cpu/CPUAttention.cpp``.
    """
    if query.ndim != 4 or key.ndim != 4 or key.shape[2] == 0 or query.shape[2] % key.shape[2]:
        raise ValueError(
            "expected (N, length, heads, size) with a whole number of query heads for each key head, "
            f"got {list(query.shape)} and {list(key.shape)}"
        )
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[1] != k.shape[1]:
        k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    bias = _bias(mask, causal, q, k.shape[2])
    if sinks is None and has_fused_kernel(q):
        y = F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    else:
        scores = widen(q) @ widen(k).mT * (q.shape[3] ** -0.5 if scale is None else scale)
        y = (_softmax(scores if bias is None else scores + bias, sinks) @ widen(v)).to(q.dtype)
    return y.transpose(1, 2).flatten(2)


def has_fused_kernel(query: Tensor) -> bool:
    """The fused CPU kernel has no second derivative, and no rule for ``vmap``."""
    return not query.is_cpu or not (torch.is_grad_enabled() or in_transform())


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is not None:
        extra = widen(sinks).reshape(-1, 1, 1).expand(*scores.shape[:3], 1)
        return torch.cat([scores, extra], -1).softmax(-1)[..., :-1]
    blind = (scores == -torch.inf).all(-1, keepdim=True)  # Such a query gives zeros, as in the fused kernel.
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def _bias(mask: Tensor | None, causal: bool, q: Tensor, keys: int) -> Tensor | None:
    length = q.shape[2]
    if mask is None and not causal:
        return None
    if mask is None or mask.ndim == 0:
        positions = torch.arange(keys, device=q.device)
        hidden = positions > torch.arange(length, device=q.device)[:, None] + (keys - length)
        return q.new_zeros(length, keys).masked_fill(
            hidden if mask is None else hidden & (mask < 1e-6), -torch.inf
        )
    if not mask.is_floating_point():
        mask = q.new_zeros(mask.shape).masked_fill(mask == 0, torch.finfo(q.dtype).min)
    if mask.ndim == 1:
        mask = mask[None] if holds(mask.shape[0] == keys) else mask.reshape(length, -1)
    if not known(mask.shape[-1] == keys) and holds(mask.shape[-1] == length):
        mask = F.pad(mask, (keys - length, 0))
    return mask.flatten(0, -4) if mask.ndim > 4 else mask


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, heads: int, size: int, rotated: int, norm: Norm | None
) -> Tensor:
    """Rotary embedding from (length, heads * size, 1, 1) to (1, length, heads, size).

    The first half of the leading ``rotated`` channels of each head pairs with the second half. ``cos`` and
    ``sin`` hold ``rotated`` numbers for each token. See ``source/backend/cpu/CPURoPE.cpp``.
    """
    y = widen(x).reshape(1, x.shape[0], heads, size)
    if norm is not None:
        gain, bias, epsilon, rms = norm
        y = y if rms else y - y.mean(-1, keepdim=True)
        y = y * (y.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gain
        y = y if bias is None else y + bias
    cos, sin = (table.reshape(-1, 1, rotated).narrow(0, 0, x.shape[0]) for table in (cos, sin))
    turned = torch.cat([-y[..., rotated // 2 : rotated], y[..., : rotated // 2]], -1)
    return torch.cat([y[..., :rotated] * cos + turned * sin, y[..., rotated:]], -1).to(x.dtype)
