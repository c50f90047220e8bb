"""What stands for the ops that a language model imports differently: packed, and aware of its cache."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..format.schema import AttentionParam, Convolution2D, LinearAttentionParam
from ..format.weights import conv_weight
from ..importer import probe
from ..importer.builder import Builder
from ..importer.lowerings.attention import as_pixels, mix_tokens
from ..importer.values import Stored, Value
from .layers import PackedLinear
from .matrices import PackedMatrix
from .mixing import CachedAttention, CachedMixer, kept_tokens


def linear(p: Convolution2D, matrix: PackedMatrix | None, b: Builder, x: Value) -> Value:
    assert p.common
    columns, rows = p.common.input_count, p.common.output_count
    if len(p.bias) not in (0, rows):
        raise ValueError(f"{rows} output channels need as many biases, got {len(p.bias)}")
    if x.meta.shape[1:] != (columns, 1, 1):
        raise ValueError(f"expected tokens as (N, {columns}, 1, 1), got {list(x.meta.shape)}")
    weights = {"bias": Stored("bias", p.bias)} if len(p.bias) and (matrix or p.bias.any()) else {}
    if matrix:
        module: nn.Linear = PackedLinear(matrix)
    else:
        module = nn.Linear(columns, rows, bias=False, device="meta")
        weights["weight"] = Stored("weight", conv_weight(p, rows * columns).reshape(rows, columns))
    tokens = b.call(torch.reshape, x, (-1, columns))
    y = b.layer(module, tokens, weights=weights, probe=lambda x: probe.meta((len(x), rows)))
    return b.call(torch.reshape, y, (-1, rows, 1, 1)).tagged("NC4HW4")


class Mixing:
    """Lowers the layers that read the step, which is the graph's first argument."""

    def __init__(self, step: fx.Node, scale: float) -> None:
        self.step, self.scale = step, scale
        self.layers: dict[int, CachedAttention] = {}

    def attention(
        self,
        p: AttentionParam,
        b: Builder,
        query: Value,
        key: Value,
        value: Value,
        mask: Value | None = None,
        sinks: Value | None = None,
    ) -> Value:
        """A constant ``mask`` is the window: the importer has worked out which of the masks is meant."""
        window = 0
        if mask is not None and mask.const is not None:
            window, mask = int(mask.const.flatten()[0]), None
        source = b.op_index
        if p.kv_shared_layer_index >= 0:
            if not (other := self.layers.get(p.kv_shared_layer_index)):
                raise ValueError(
                    f"it shares the cache of layer {p.kv_shared_layer_index}, which is not before it"
                )
            source, other.is_shared, key, value = other.source, True, query, query
        elif value.layout == "NC4HW4":
            value = b.call(torch.reshape, value, (1, -1, *key.meta.shape[2:]))
        module = CachedAttention(b.op_index, source, window, self.scale or max(p.attn_scale, 0) or None)
        self.layers[p.layer_index] = module
        y = b.layer(module, self.step, query, key, value, mask, sinks and b.as_weight(sinks), probe=_attended)
        return as_pixels(b, y) if p.output_c4 else b.call(torch.unsqueeze, y, 0)

    def linear_attention(self, p: LinearAttentionParam, b: Builder, *inputs: Value) -> Value:
        def call(mixer: Any, *args: Value) -> Value:
            shape: Callable[..., Tensor] = probe.of_module(mixer)
            return b.layer(CachedMixer(b.op_index, mixer), self.step, *args, probe=lambda _, *x: shape(*x))

        return mix_tokens(b, p, *inputs, call)  # type: ignore[call-arg, arg-type]

    def choose_tokens(self, b: Builder, x: Value, *_: Value) -> Value:
        pixels = x.rank == 4 and x.layout == "NC4HW4"
        width = x.meta.shape[1 if pixels else -1]
        rows = b.call(kept_tokens, self.step, b.call(torch.reshape, x, (-1, width)), probe=lambda _, x: x)
        return b.call(torch.reshape, rows, (-1, width, 1, 1) if pixels else (1, -1, width))


def _attended(step: object, query: Tensor, key: Tensor, value: Tensor, *_: Tensor | None) -> Tensor:
    ranks = {query.ndim, key.ndim, value.ndim}
    if ranks != {4} or not key.shape[2] or query.shape[2] % key.shape[2] or query.shape[3] != key.shape[3]:
        raise ValueError(f"queries of {list(query.shape)} do not fit keys of {list(key.shape)}")
    return probe.meta((math.prod(query.shape[:2]), query.shape[2] * value.shape[3]))
