"""What a model remembers of each sequence, and one call's view of that.

The graph has no batch axis. A call lays the real tokens of all rows end to end, and only the layers that
mix tokens look at where one sequence ends and the next begins.
"""

import copy
import math
import mmap
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from ..support.tracing import is_eager

_SMALLEST_CAPACITY = 256


@dataclass
class Memory:
    """The past of one sequence, without its padding."""

    columns: list[int] = field(default_factory=list)
    """Where in the padded row each token stood."""
    buffers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By layer, keys and values as (capacity, heads, size). Those past ``columns`` are undefined."""
    states: dict[int, Any] = field(default_factory=dict)
    """By layer, a summary of all tokens so far, which is replaced and never written to."""

    def extend(self, layer: int, key: Tensor, value: Tensor, differentiable: bool) -> tuple[Tensor, Tensor]:
        """All keys and values up to these. Only autograd makes that a copy."""
        start, end = len(self.columns), len(self.columns) + len(key)
        if differentiable:
            if start:
                old_key, old_value = self.buffers[layer]
                key, value = torch.cat([old_key[:start], key]), torch.cat([old_value[:start], value])
            # With no room to spare, a later call cannot write where autograd has read.
            self.buffers[layer] = key, value
            return key, value
        keys, values = self.reserve(layer, key, value)
        keys[start:end], values[start:end] = key, value
        return keys[:end], values[:end]

    def reserve(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's buffers, with room for these keys and values."""
        start, old = len(self.columns), self.buffers.get(layer)
        if old and old[0].shape[0] >= start + key.shape[0] and _is_writable(old[0], key):
            return old
        capacity = max(_SMALLEST_CAPACITY, (start + len(key)) * 3 // 2)
        with torch.inference_mode(False):  # Or no later call outside that mode could write to them.
            new = _room(key, capacity), _room(value, capacity)
        for target, source in zip(new, old or (), strict=False):
            target[:start] = source[:start].detach()
        self.buffers[layer] = new
        return new

    def copy(self) -> "Memory":
        buffers = {layer: (key.clone(), value.clone()) for layer, (key, value) in self.buffers.items()}
        return Memory(list(self.columns), buffers, dict(self.states))


def _room(like: Tensor, capacity: int) -> Tensor:
    """On the CPU, pages of its own: those not yet used cost nothing, and all go back to the system."""
    shape = capacity, *like.shape[1:]
    if not like.is_cpu or not is_eager(like):
        return like.new_empty(shape)
    pages = mmap.mmap(-1, math.prod(shape) * like.element_size(), access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


def _is_writable(buffer: Tensor, like: Tensor) -> bool:
    fits = buffer.dtype == like.dtype and buffer.device == like.device and buffer.is_contiguous()
    return fits and not buffer.requires_grad and not buffer.is_inference()


@dataclass
class Step:
    """One run of the graph, over the new tokens of one or more sequences."""

    lengths: list[int]
    memories: list[Memory]
    keep: Tensor | None
    """The tokens whose logits are wanted, if not all."""
    caching: bool
    states: list[dict[int, Any]]
    """What the memories' states become if the run ends well."""
    shared: dict[int, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)
    """The keys and values of each sequence, for the later layers that share them."""


class History(CacheLayerMixin):
    """The one layer of a ``transformers`` cache, which holds a :class:`Memory` for each row."""

    is_sliding = False
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()
        self.memories: list[Memory] = []
        self.width = 0

    @classmethod
    def of(cls, cache: Cache, rows: int) -> "History":
        """The history in ``cache``. An empty cache of any kind gets one in place of its layers."""
        if not isinstance(cache, Cache):
            raise TypeError(f"past_key_values must be a transformers Cache, got {type(cache).__name__}")
        if not cache.layers or not isinstance(cache.layers[0], cls):
            if cache.get_seq_length():
                raise ValueError("past_key_values holds keys and values that this model did not compute")
            cache.layers, cache.layer_class_to_replicate = [cls()], None
        history = cache.layers[0]
        assert isinstance(history, cls)
        if not history.width:
            history.memories = [Memory() for _ in range(rows)]
        if len(history.memories) != rows:
            raise ValueError(f"past_key_values holds {len(history.memories)} sequences, got {rows}")
        return history

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        return not any(memory.states for memory in self.memories)

    def get_seq_length(self) -> int:
        return self.width

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.width + query_length, 0

    def reset(self) -> None:
        self.memories, self.width = [], 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"expected minus the number of tokens to remove, got {tokens_to_remove}")
        if tokens_to_remove and not self.is_croppable:
            raise ValueError("this model keeps a summary of the past, from which tokens cannot be removed")
        self.width = max(self.width + int(tokens_to_remove), 0)
        for memory in self.memories:
            memory.columns = [column for column in memory.columns if column < self.width]

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.width:
            rows = torch.arange(len(self.memories), device="cpu")[torch.as_tensor(indices).cpu()].tolist()
            self.memories = [
                self.memories[row].copy() if row in rows[:i] else self.memories[row]
                for i, row in enumerate(rows)
            ]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.memories), device="cpu").repeat_interleave(repeats))

    def __deepcopy__(self, memo: object) -> "History":
        result = copy.copy(self)
        result.memories = [memory.copy() for memory in self.memories]
        return result

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("only the model that made this cache can add to it")

    lazy_initialization = update
