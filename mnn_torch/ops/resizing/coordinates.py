"""Where a resize reads: MNN's float32 arithmetic for output sizes, source indices and weights."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ...support.sizes import fixed_float32, maximum
from ...support.tracing import exporting_onnx, is_static

Mode = Literal["nearest", "nearest_round", "bilinear", "bicubic"]
Coordinates = Literal["asymmetric", "align_corners", "half_pixel", "pytorch_half_pixel", "tf_half_pixel"]
Step = float | Tensor | tuple[float, float] | None
"""How far apart outputs are: 1 / scale for a number or tensor, or None for input size / output size.
A pair is (step, offset) outright, whatever the coordinate mode."""

BLENDING = ("bilinear", "bicubic")


class Axis(NamedTuple):
    """How one axis is resized."""

    inputs: int
    outputs: int
    scale: Step
    mode: Mode
    coordinates: Coordinates

    def taps(self, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
        """For each tap, every output's index into the inputs, and its weight. Nearest has no weights."""
        positions = source_positions(self.inputs, self.outputs, self.scale, self.coordinates, device)
        return taps(positions, self.inputs, self.mode)


def scaled_size(size: int, scale: float) -> int:
    """``trunc(size * scale)`` with a float32 product, in integer arithmetic when ``size`` is symbolic.

    >>> scaled_size(10, 0.7), int(10 * fixed_float32(0.7))
    (7, 6)
    """
    scale = fixed_float32(scale)
    if is_static(size):
        return int(fixed_float32(int(size) * scale))
    # A scale this near a simple fraction acts as that fraction, for results below 2**23 / denominator.
    for denominator in range(1, 101):
        numerator = round(scale * denominator)
        if -numerator / 2**25 <= scale * denominator - numerator <= numerator / 2**24:
            return size * numerator // denominator
    # ONNX has float32 scalars, and MNN would overflow on the int64 products below.
    if isinstance(size, Tensor):
        return (size.float() * scale).long()
    if exporting_onnx():
        traced: Any = torch.sym_float(size)
        return math.floor(traced * scale)
    # Otherwise add half a unit in the last place, which doubles each time the product passes a power of two.
    mantissa, exponent = math.frexp(scale)
    numerator, denominator = int(mantissa * 2**24), 2 ** (24 - exponent)
    product = size * numerator
    octave = 1
    for bit in range(20):
        threshold = -(-(denominator << (bit + 1)) // numerator)
        octave = octave + 2**bit * _at_least(size, threshold)
    return (product + octave * denominator // 2**24) // denominator


def _at_least(size: int, threshold: int) -> int:
    """1 if ``size >= threshold`` and otherwise 0, with no branch, for sizes below 2**31."""
    return (size + (2**31 - threshold)) // 2**31 if threshold < 2**31 else 0


def _quotient(a: int, b: int, device: torch.device) -> float | Tensor:
    if is_static(a) and is_static(b):
        return fixed_float32(a / b)
    one = torch.ones(1, dtype=torch.float32, device=device)
    return (one * a) / (one * b)  # CUDA divides by a number through its reciprocal, which rounds twice.


def source_positions(n: int, m: int, scale: Step, coordinates: Coordinates, device: torch.device) -> Tensor:
    """The float32 position in ``n`` inputs of each of ``m`` outputs."""
    i = torch.arange(m, device=device).to(torch.float32)
    if isinstance(scale, tuple):
        return i * scale[0] + scale[1]
    if coordinates == "align_corners":
        return i * _quotient(n - 1, max(m - 1, 1) if is_static(m) else _positive(m - 1), device)
    if scale is None:
        step = _quotient(n, m, device)
    else:
        step = (
            scale.float().reciprocal()
            if isinstance(scale, Tensor)
            else fixed_float32(1 / fixed_float32(scale))
        )
    if coordinates == "asymmetric":
        return i * step
    if coordinates == "tf_half_pixel":
        return i * step + step * 0.5
    u = i * step + (step * 0.5 - 0.5)
    if coordinates == "pytorch_half_pixel":  # A single output reads position 0.
        return u * (torch.ones_like(u) * (m - 1)).clamp(max=1)
    return u


def _positive(size: int) -> int:
    return size.clamp(min=1) if isinstance(size, Tensor) else maximum(size, 1)


def taps(u: Tensor, n: int, mode: Mode) -> tuple[list[Tensor], list[Tensor]]:
    """For positions ``u`` in ``n`` inputs, the index and the weight of each tap. Nearest has no weights."""
    below = (u + 0.499 if mode == "nearest_round" else u).floor()
    t = u - below
    if mode == "bilinear":
        indices, weights = [below, below + 1], [1 - t, t]
    elif mode == "bicubic":
        # MNN truncates for the indices but floors for the weights, so they disagree when u is negative.
        centre = below.clamp(min=0)
        indices = [centre - 1, centre, centre + 1, centre + 2]
        weights = [_outer(1 + t), _inner(t), _inner(1 - t), _outer(2 - t)]
    else:
        indices, weights = [below], []
    return [index.long().clamp(0, n - 1) for index in indices], weights


def _inner(d: Tensor) -> Tensor:
    """Keys' cubic with A = -0.75, up to distance 1. The order of the terms decides the last bits."""
    return 1 - 2.25 * d * d + 1.25 * d * d * d


def _outer(d: Tensor) -> Tensor:
    """The same from distance 1 to 2. MNN takes the square term in float64; two float32 parts do as well."""
    head = (d * 256).floor() / 256
    return 3 - 6 * d + 3.75 * head * head - 0.75 * d * d * d + 3.75 * (d - head) * (d + head)
