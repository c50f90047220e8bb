"""The measures of how far a tensor is from MNN's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..checking.metrics import relative_error


class Distance(NamedTuple):
    error: float
    """The largest difference over the largest expected magnitude; of int32, the share that differ."""
    largest: float
    """The largest difference itself."""
    noise: float
    """The norm of the difference over that of the expected tensor."""
    cosine: float


def distance(actual: Tensor, expected: Tensor) -> Distance:
    """How far apart two tensors are. Other shapes, or a NaN on one side, are infinitely far.

    >>> distance(torch.tensor([0.0, 2.0]), torch.tensor([0.0, 4.0]))
    Distance(error=0.5, largest=2.0, noise=0.5, cosine=1.0)
    """
    error = relative_error(actual, expected)
    if error in (0, math.inf):
        return Distance(error, error, error, float(error == 0))
    ours, theirs = (x.detach().cpu().double().nan_to_num(0, 0, 0).flatten() for x in (actual, expected))
    difference = ours - theirs
    if expected.dtype == torch.int32:
        error = int(difference.count_nonzero()) / len(difference)
    noise = float(difference.norm()) / (float(theirs.norm()) or 1.0)
    return Distance(
        error, float(difference.abs().max()), noise, float(torch.cosine_similarity(ours, theirs, 0))
    )
