"""The resizes of an image that one built-in operator does, torch's or ONNX's, with MNN's values."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...support.tracing import known
from .coordinates import Coordinates, Mode

# Steps of a power of two make every position exact, however the formula for it is arranged.
_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)
_REPEATING = (
    ("nearest", "asymmetric"),
    ("nearest", "tf_half_pixel"),
    ("nearest_round", "half_pixel"),
    ("nearest_round", "pytorch_half_pixel"),
)


def interpolate(x: Tensor, sizes: Sequence[int], mode: Mode, coordinates: Coordinates) -> Tensor | None:
    """(N, C, H, W) through ``F.interpolate``, or None where that would read other positions."""
    pairs = list(zip(x.shape[2:], sizes, strict=True))
    if (mode, coordinates) in _REPEATING:
        exact = x.is_floating_point() and all(_exact_multiple(m, n) for n, m in pairs)
        return F.interpolate(x, list(sizes), mode="nearest") if exact else None
    if mode != "bilinear" or x.dtype == torch.float64:  # Its positions would be float64 too.
        return None
    centred = coordinates == "half_pixel" or (
        coordinates == "pytorch_half_pixel" and all(known(m > 1) for m in sizes)
    )
    if coordinates == "align_corners" or (
        centred and all(_exact_multiple(m, n) or _exact_multiple(n, m) for n, m in pairs)
    ):
        return F.interpolate(x, list(sizes), mode="bilinear", align_corners=not centred)
    return None


def _exact_multiple(large: int, small: int) -> bool:
    return any(known(large == small * factor) for factor in _EXACT_FACTORS)


def onnx_resize(x: Tensor, sizes: Sequence[int], mode: Mode, coordinates: Coordinates) -> Tensor | None:
    """ONNX's Resize, which has more coordinate modes, and which MNN's converter turns into one Interp."""
    if mode != "bilinear" or coordinates == "tf_half_pixel" or x.dtype == torch.float64:
        return interpolate(x, sizes, mode, coordinates)
    shape = [*x.shape[:2], *sizes]
    wanted = torch.cat([torch.full((1,), size, dtype=torch.int64, device=x.device) for size in shape])
    attributes: dict[str, Any] = {"mode": "linear", "coordinate_transformation_mode": coordinates}
    return torch.onnx.ops.symbolic("Resize", (x, None, None, wanted), attributes, dtype=x.dtype, shape=shape)
