"""Telling whether a graph, run on a whole batch, gave each sample its own result."""

import torch
from torch import Tensor

from ..graph.samples import Outputs
from ..support.internals import tree_leaves


def same_results(whole: Outputs, singles: Outputs, count: int) -> bool:
    """Whether ``whole`` holds the results of ``count`` samples, which ``singles`` has joined on axis 0.

    Beside an output that is joined in that way, others may have the samples on another axis, or on none.
    """
    pairs = list(zip(tree_leaves(whole), tree_leaves(singles), strict=True))
    if count == 0:
        return not any(a.numel() for a, _ in pairs)
    if not any(a.shape == b.shape for a, b in pairs):
        return False
    return all(_close(a, b) if a.shape == b.shape else _close_elsewhere(a, b, count) for a, b in pairs)


def _close_elsewhere(whole: Tensor, singles: Tensor, count: int) -> bool:
    stacked, whole = singles.unflatten(0, (count, -1)), torch.atleast_1d(whole)
    forms = [whole.movedim(axis, 0).unsqueeze(axis + 1) for axis in range(whole.ndim)]
    forms.append(whole.expand(count, *whole.shape))
    return any(x.shape == stacked.shape and _close(x, stacked) for x in forms)


def _close(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors differ by no more than adding up in another order would explain."""
    if not a.is_floating_point() or not a.numel():
        return torch.equal(a, b)
    scale = b.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(a, b, rtol=0, atol=scale * torch.finfo(a.dtype).eps ** (2 / 3), equal_nan=True)
