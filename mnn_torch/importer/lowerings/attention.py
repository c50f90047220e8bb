"""The fused ops of ``--transformerFuse`` and of MNN's exporter for language models."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...format.schema import AttentionParam, LayerNorm, LinearAttentionParam, OpType, RoPEParam
from ...ops import attention as ops
from ...ops.attention.linear import GatedDeltaRule, ShortConv
from ...support.checks import check_count
from .. import probe
from ..builder import Builder
from ..registry import lowers
from ..values import Stored, Value

_KEYS_AND_VALUES: WeakKeyDictionary[Builder, dict[int, tuple[Value, Value]]] = WeakKeyDictionary()
"""By layer index, for the later layers that share them."""


@lowers(OpType.Attention)
def attention(
    b: Builder,
    p: AttentionParam,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    sinks: Value | None = None,
) -> Value:
    layers = _KEYS_AND_VALUES.setdefault(b, {})
    if p.kv_shared_layer_index >= 0:
        if p.kv_shared_layer_index not in layers:
            raise ValueError(
                f"it shares the cache of layer {p.kv_shared_layer_index}, which does not run before it"
            )
        key, value = layers[p.kv_shared_layer_index]
    else:
        if value.layout == "NC4HW4":
            value = b.call(torch.reshape, value, b.sizes(key))
        if p.kv_cache:
            key, value = b.layer(ops.KVCache(), key, value)
    layers[p.layer_index] = key, value
    # With neither cache nor mask, the converter fused a block in which every token sees every other.
    options = {"causal": p.kv_cache, "scale": p.attn_scale if p.attn_scale > 0 else None}
    y = b.call(ops.attention, query, key, value, mask, sinks and b.as_weight(sinks), rank=3, **options)
    return as_pixels(b, y) if p.output_c4 else y


def as_pixels(b: Builder, x: Value) -> Value:
    """Each vector along the last axis as an image of one pixel, which is what a convolution takes."""
    return b.call(torch.reshape, x, (-1, b.sizes(x)[-1], 1, 1)).tagged("NC4HW4")


@lowers(OpType.RoPE)
def rope(b: Builder, p: RoPEParam, query: Value, key: Value, cos: Value, sin: Value) -> list[Value]:
    check_count("the number of heads", min(p.num_head, p.kv_num_head))
    rotated = (p.rope_cut_head_dim if 0 < p.rope_cut_head_dim < p.head_dim else p.head_dim) // 2 * 2
    check_count("the number of rotated channels", rotated)
    b.freeze(cos)
    b.freeze(sin)
    sides = (
        (query, p.num_head, _norm(b, p.q_norm, "q_norm")),
        (key, p.kv_num_head, _norm(b, p.k_norm, "k_norm")),
    )
    return [
        b.call(ops.rope, x, cos, sin, heads, p.head_dim, rotated, norm, rank=4, probe=_rotated).tagged("NHWC")
        for x, heads, norm in sides
    ]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, heads: int, size: int, rotated: int, norm: Any) -> Tensor:
    for table in (cos, sin):
        if table.numel() % rotated or table.numel() < len(x) * rotated:
            raise ValueError(f"{len(x)} tokens need {rotated} angles each, got {list(table.shape)}")
    if norm and len(norm[0]) not in (1, size):
        raise ValueError(f"it has {len(norm[0])} gains for heads of {size}")
    return probe.meta_like(x).reshape(1, len(x), heads, size)


def _norm(b: Builder, p: LayerNorm | None, field: str) -> tuple[Value, Value | None, float, bool] | None:
    if p is None or not len(p.gamma):
        return None
    gain = b.parameter(Stored(f"{field}.gamma", p.gamma))
    bias = b.parameter(Stored(f"{field}.beta", p.beta)) if len(p.beta) == len(p.gamma) else None
    return gain, bias, p.epsilon, p.use_rms_norm


@lowers(OpType.LinearAttention)
def linear_attention(
    b: Builder, p: LinearAttentionParam, x: Value, gate: Value, beta: Value, weight: Value
) -> Value:
    return mix_tokens(b, p, x, gate, beta, weight, partial(b.layer, rank=4))


def mix_tokens(
    b: Builder,
    p: LinearAttentionParam,
    x: Value,
    gate: Value,
    beta: Value,
    weight: Value,
    call: Callable[..., Value],
) -> Value:
    """Linear attention, where ``call`` takes the layer and its inputs."""
    packed, weight = x.layout == "NC4HW4", b.as_weight(weight)
    if packed:  # One sequence, as (length, channels, 1, 1).
        x = b.call(torch.permute, b.call(torch.flatten, x, 2), (2, 1, 0))
    if p.attn_type == "short_conv":
        y = call(ShortConv(), x, weight)
    elif p.attn_type == "gated_delta_rule":
        sizes = (p.num_k_heads, p.num_v_heads, p.head_k_dim, p.head_v_dim)
        if min(sizes) < 1 or p.num_v_heads % p.num_k_heads:
            raise ValueError(f"expected positive sizes, and key heads that divide value heads, got {sizes}")
        y = call(GatedDeltaRule(*sizes, p.use_qk_l2norm), x, gate, beta, weight)
    else:
        raise ValueError(f"expected the type 'gated_delta_rule' or 'short_conv', got {p.attn_type[:40]!a}")
    return as_pixels(b, y) if packed else y
