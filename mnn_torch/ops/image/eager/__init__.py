"""Quicker ways to bilinear levels for plain calls on the CPU. They are bit for bit those of ``pixels.py``.

Whole-image temporaries cost more than the arithmetic, so both work a piece at a time in kept memory, and
normalise each piece as they write it. ``upright`` is for the usual job, and ``warped`` for the rest.
"""

import torch
from torch import Tensor

from ....support.devices import is_eager_on_cpu
from ..settings import Settings
from ..tables import sample_points
from ..transforms import FixedMatrix, is_separable
from . import upright, warped
from .levels import Channels

__all__ = ["Channels", "applies", "resample"]


def applies(image: Tensor, matrix: FixedMatrix | Tensor, s: Settings) -> bool:
    plain = is_eager_on_cpu(image) and (not isinstance(matrix, Tensor) or is_eager_on_cpu(matrix))
    return plain and s.filter == "bilinear" and not s.smooth and len(image) > 0 and min(image.shape[2:]) > 1


def resample(
    image: Tensor, matrix: FixedMatrix | Tensor, s: Settings, channels: Channels, planar: bool
) -> Tensor:
    """Float32 (N, c, h, w) if ``planar``, or else (N, h, w, c), from (N, C, H, W) with any strides."""
    interleaved = image.dtype == torch.uint8 and (s.layout == "NHWC" or image.shape[1] == 1)
    if interleaved and not isinstance(matrix, Tensor) and is_separable(matrix):
        return upright.resample(image.permute(0, 2, 3, 1), matrix, s, channels, planar)
    points = sample_points(matrix, (image.shape[2], image.shape[3]), image, s)
    return warped.resample(image, points, s.padding_value, channels, planar)
