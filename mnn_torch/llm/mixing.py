"""The layers that look across tokens, and so must keep the sequences of a step apart."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.attention import attention
from ..ops.state import Stateful
from .cache import Step


class CachedAttention(nn.Module):
    """Causal attention from (1, tokens, heads, size) to (tokens, heads * size).

    ``slot`` is its place in the cache. It reads the keys and values of ``source``, which is another
    layer's slot where layers share them. A ``window`` of 0 sees the whole past.
    """

    def __init__(self, slot: int, source: int, window: int, scale: float | None) -> None:
        super().__init__()
        self.slot, self.source, self.window, self.scale = slot, source, window, scale
        self.is_shared = False

    def forward(
        self, step: Step, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        if self.source != self.slot:
            pasts = step.shared[self.source]
        else:
            key, value = key.to(query.dtype), value.to(query.dtype)  # Autocast may have narrowed some.
            pasts = list(zip(key[0].split(step.lengths), value[0].split(step.lengths), strict=True))
            if step.caching:
                tracked = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
                pairs = zip(step.memories, pasts, strict=True)
                pasts = [memory.extend(self.slot, *new, tracked) for memory, new in pairs]
            if self.is_shared:
                step.shared[self.slot] = pasts
        parts = [
            self._attend(q, *past, mask, sinks)
            for q, past in zip(query[0].split(step.lengths), pasts, strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
        if mask is not None:
            return attention(q[None], k[None], v[None], mask, sinks, scale=self.scale)[0]
        if self.window:
            k, v = k[1 - len(q) - self.window :], v[1 - len(q) - self.window :]
        square = len(q) == len(k) and not 0 < self.window < len(q) and sinks is None
        if len(q) > 1 and not square:
            mask = visible(len(q), len(k), self.window, q.device)
        if sinks is not None:
            return attention(q[None], k[None], v[None], mask, sinks, scale=self.scale)[0]
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=square, scale=self.scale, enable_gqa=True)
        return y[0].transpose(0, 1).flatten(1)

    def extra_repr(self) -> str:
        return f"window={self.window}" if self.window else ""


def visible(queries: int, keys: int, window: int, device: torch.device) -> Tensor:
    """Which of the keys each of the last ``queries`` tokens sees."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask.triu(keys - queries - window + 1) if window else mask


class CachedMixer(nn.Module):
    """Linear attention or a short convolution over (1, channels, tokens), with its state in the cache."""

    def __init__(self, slot: int, mixer: Stateful) -> None:
        super().__init__()
        self.slot, self.mixer = slot, mixer

    def forward(self, step: Step, x: Tensor, *rest: Tensor) -> Tensor:
        *gates, weight = rest
        pieces = [gate.reshape(x.shape[2], -1).split(step.lengths) for gate in gates]
        mixer = copy.copy(self.mixer)  # Other threads may be running the model too.
        mixer.carrying, parts = True, []
        for memory, states, *inputs in zip(
            step.memories, step.states, x.split(step.lengths, 2), *pieces, strict=True
        ):
            mixer.state = memory.states.get(self.slot)
            parts.append(mixer.forward(*inputs, weight))
            states[self.slot] = mixer.state
        return torch.cat(parts, 1)


def kept_tokens(step: Step, x: Tensor) -> Tensor:
    """The rows of ``x`` whose logits are wanted."""
    return x if step.keep is None else x[step.keep]
