"""From a padded batch to sequences that lie end to end, and back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .cache import History, Memory


class Layout(NamedTuple):
    real: np.ndarray | None
    """The flat positions in the batch that are not padding, unless that is all of them."""
    positions: np.ndarray
    """Of each real token in its sequence."""
    lengths: list[int]
    memories: list[Memory]
    columns: list[list[int]]
    """Of each row's real tokens, counting those of earlier calls."""
    keep: np.ndarray | None
    """For each wanted position in the batch, the real token whose logits it gets, unless each its own."""
    kept: int
    """The wanted positions in a row."""


def lay_out(
    shape: Sequence[int],
    mask: Tensor | None,
    position_ids: Tensor | None,
    logits_to_keep: int | Tensor,
    history: History | None,
) -> Layout:
    rows, length = shape
    width = history.width if history else 0
    if mask is not None and (
        mask.ndim != 2 or len(mask) != rows or mask.shape[1] not in (length, width + length)
    ):
        raise ValueError(f"expected an attention_mask of {[rows, width + length]}, got {list(mask.shape)}")
    real = np.ones(shape, bool) if mask is None else (mask[:, -length:] != 0).cpu().numpy()
    counts = real.cumsum(1)
    lengths = counts[:, -1]
    memories = history.memories if history else [Memory() for _ in range(rows)]
    if position_ids is None:
        positions = counts - 1 + np.array([[len(memory.columns)] for memory in memories])
    elif position_ids.ndim != 2 or len(position_ids) not in (1, rows) or position_ids.shape[1] != length:
        raise ValueError(f"expected position_ids of {[rows, length]}, got {list(position_ids.shape)}")
    else:
        positions = np.broadcast_to(position_ids.cpu().numpy(), shape)

    wanted = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep.cpu().numpy()
    latest = (lengths.cumsum() - lengths)[:, None] + np.maximum(counts[:, wanted] - 1, 0)
    keep = np.minimum(latest, lengths.sum() - 1).reshape(-1)
    columns = [(np.flatnonzero(row) + width).tolist() for row in real]
    if position_ids is not None and mask is None and history is None:
        # As in transformers, positions that start again mark several sequences packed into one row.
        starts = np.flatnonzero(np.diff(positions, prepend=positions[:, :1]) != 1)
        lengths = np.diff(starts, append=real.size)
        memories = [Memory() for _ in starts]
    return Layout(
        None if real.all() else np.flatnonzero(real),
        positions[real].astype(np.int32),
        lengths.tolist(),
        memories,
        columns,
        None if np.array_equal(keep, np.arange(lengths.sum())) else keep,
        latest.shape[1],
    )
