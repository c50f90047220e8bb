"""A parameter's numbers in float32, with the file's own wherever the module only holds them rounded."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..format.errors import MNNError

_CHUNK = 2**20


def changed_values(stored: np.ndarray, tensor: Tensor, casts: Sequence[torch.dtype]) -> np.ndarray | None:
    """The flat numbers of ``tensor``, or None if they are all still ``stored``.

    ``casts`` are the narrower types that the model has been through. Without ``stored``, all are changed.
    """
    if tensor.is_meta:
        raise MNNError("its weights are on the meta device, which holds no numbers")
    held, stored = tensor.cpu().reshape(-1), stored.reshape(-1)
    if len(stored) != len(held):
        return _finite(held.float().numpy())
    values = None
    for start in range(0, len(held), _CHUNK):
        part = slice(start, start + _CHUNK)
        exact = rounded = torch.tensor(stored[part], dtype=torch.float32, device="cpu")
        if torch.equal(exact.to(held.dtype), held[part]):
            continue
        for dtype in casts:
            rounded = rounded.to(dtype)
        same = (exact.to(held.dtype) == held[part]) | (rounded.to(held.dtype) == held[part])
        same |= exact.isnan() & held[part].isnan()
        if not same.all():
            values = np.array(stored, np.float32) if values is None else values
            values[part][~same.numpy()] = _finite(held[part][~same].float().numpy())
    return values


def fits_fp16(values: np.ndarray) -> bool:
    return bool(max(values.max(initial=0), -values.min(initial=0)) <= np.finfo(np.float16).max)


def _finite(values: np.ndarray) -> np.ndarray:
    extremes = np.array([values.min(initial=0), values.max(initial=0)])
    if not np.isfinite(extremes).all():
        raise MNNError("its weights hold " + ("NaN" if np.isnan(extremes).any() else "an infinity"))
    return values
