"""The elementwise operators that torch has no single function for. MNN holds booleans as int32."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..support.tracing import exporting_onnx
from .reduction import widen

_RELATIONS = {"<": torch.lt, "<=": torch.le, "==": torch.eq, "!=": torch.ne, ">=": torch.ge, ">": torch.gt}


def compare(a: Tensor, b: Tensor, relation: str) -> Tensor:
    return _RELATIONS[relation](a, b).to(torch.int32)


def logical_or(a: Tensor, b: Tensor) -> Tensor:
    return ((a != 0) | (b != 0)).to(torch.int32)


def select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition != 0, a, b)


def divide_toward_zero(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode="trunc")


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode="floor")


def floor_mod(a: Tensor, b: Tensor) -> Tensor:
    """``a - floor(a / b) * b``, with each step rounded. See ``source/backend/cpu/BinaryUtils.hpp``."""
    return a - torch.floor(a / b) * b


def squared_difference(a: Tensor, b: Tensor) -> Tensor:
    return torch.square(a - b)


def mul_silu(a: Tensor, b: Tensor) -> Tensor:
    return a * F.silu(b)


def erfinv(x: Tensor) -> Tensor:
    """``torch.erfinv``. ONNX has none, so there it is Winitzki's estimate and two of Newton's steps."""
    if not exporting_onnx():
        return torch.erfinv(x)
    log = torch.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * 0.147) + log / 2
    y = estimate = x.sign() * (torch.sqrt(middle * middle - log / 0.147) - middle).relu().sqrt()
    for _ in range(2):
        y = y - (y.erf() - x) * torch.exp(y * y) * (math.sqrt(math.pi) / 2)
    return torch.where(x.abs() < 1, y, estimate)


def round_half_away(x: Tensor) -> Tensor:
    """C's ``roundf``, where ``torch.round`` takes halves to the even neighbour.

    >>> round_half_away(torch.tensor([-2.5, 0.49999997, 0.5, 2.5])).tolist()
    [-3.0, 0.0, 1.0, 3.0]
    """
    whole = torch.trunc(x)
    return torch.where(torch.abs(x - whole) >= 0.5, whole + torch.sign(x), whole)


def exp(x: Tensor) -> Tensor:
    """MNN clamps the argument to 87 either way, so the result is never zero or infinite."""
    return torch.exp(x.clamp(-87, 87))


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    """``torch.clamp`` for finite bounds that the type of ``x`` may not hold: they stop at its largest number.

    >>> clamp(torch.tensor([-1, torch.inf]).half(), 0, 1e9).tolist()
    [0.0, 65504.0]
    """
    return x.clamp(in_range(low, x.dtype), in_range(high, x.dtype))


def in_range(number: float, dtype: torch.dtype) -> float:
    """A finite ``number`` that a float type cannot hold becomes the nearest one that it can."""
    if not dtype.is_floating_point or abs(number) == math.inf:
        return number
    largest = torch.finfo(dtype).max
    return min(max(number, -largest), largest)


def softplus(x: Tensor) -> Tensor:
    return F.softplus(x)


def gelu(x: Tensor, approximate: str) -> Tensor:
    """The erf formula for "none". For "tanh" that formula with MNN's rational function in place of tanh.

    The true tanh is only 2e-4 away, but a few transformer layers make 1e-3 of that.
    """
    if approximate == "none":
        return F.gelu(x)
    wide = widen(x)
    u = ((wide * wide).mul_(0.044715 * 0.79788458).add_(0.79788458) * wide).clamp(-5, 5)
    square = u * u
    above = (((square + 378) * square).add_(17325) * square).add_(135135) * u
    below = (((square * 28).add_(3150) * square).add_(62370) * square).add_(135135)
    return ((above / below).clamp(-1, 1).add_(1) * wide).mul_(0.5).to(x.dtype)


class GELU(nn.GELU):
    """Module form of :func:`gelu`."""

    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, self.approximate)


def selu(x: Tensor, scale: float, alpha: float) -> Tensor:
    return scale * F.elu(x, alpha)


def step(x: Tensor, threshold: float) -> Tensor:
    """1 above the threshold and 0 elsewhere, as Caffe's Threshold layer."""
    return (x > threshold).to(x.dtype)


def to_bool(x: Tensor) -> Tensor:
    return (x != 0).to(torch.int32)


def to_integer(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Truncate toward zero, and wrap into a narrow type."""
    return x.to(torch.int32).to(dtype)


def to_float(x: Tensor, like: Tensor) -> Tensor:
    return x.to(like.dtype)


def reflow(x: Tensor, shape: list[int]) -> Tensor:
    """The pixels of (N, C, H, W), in order, as a ``shape`` with the same channels. Zeros follow the last.

    >>> reflow(torch.tensor([[[[1, 2], [3, 4]]]]), [1, 1, 2, 3]).tolist()
    [[[[1, 2, 3], [4, 0, 0]]]]
    """
    batch, channels, height, width = shape
    pixels = x.transpose(0, 1).flatten(1)
    pixels = F.pad(pixels, [0, batch * height * width - pixels.shape[1]])
    return pixels.reshape(channels, batch, height, width).transpose(0, 1)
