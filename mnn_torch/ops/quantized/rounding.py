"""Grids, and the casts between real numbers and their codes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor, nn

from ...support.gradients import straight_through
from ...support.sizes import fixed_float32
from ...support.substitutes import substituted
from ...support.tracing import is_eager, is_frozen

Rounding = Literal["away", "even", "trunc", "floor"]


@dataclass(frozen=True)
class Grid:
    """Code ``q``, from ``low`` to ``high``, stands for ``(q - zero) * scale``."""

    scale: float = 1.0
    zero: float = 0.0
    low: float = -128.0
    high: float = 127.0

    def contains(self, other: "Grid") -> bool:
        """Whether each point of ``other`` is one of this grid's."""
        inside = (
            self.low - self.zero <= other.low - other.zero
            and other.high - other.zero <= self.high - self.zero
        )
        return inside and self.scale == other.scale

    def in_int8(self) -> "Grid":
        """The same points, with codes that fit in an int8."""
        shift = 0 if self.low >= -128 and self.high <= 127 else 127 - self.high
        return Grid(self.scale, self.zero + shift, self.low + shift, self.high + shift)


def reciprocal(scale: float) -> float:
    """The float32 factor that MNN quantises with. A scale of 0 marks a tensor that is always 0."""
    return fixed_float32(1 / scale) if scale else 0.0


def round_through_(
    x: Tensor, rounding: Rounding = "away", low: float | None = None, high: float | None = None
) -> Tensor:
    """Round and clamp, with a gradient of 1 wherever the clamp changes nothing. It may overwrite ``x``.

    >>> round_through_(torch.tensor([-0.5, 1.5, 2.5, 9.0]), "away", -4, 4).tolist()
    [-1.0, 2.0, 3.0, 4.0]
    """
    if _is_plain(x):
        if rounding == "away":
            x = x.add_(0.5) if low is not None and low >= 0 else x.add_(x.sign(), alpha=0.5)
        x = x.round_() if rounding == "even" else x.floor_() if rounding == "floor" else x.trunc_()
        return x if low is None else x.clamp_(low, high)
    if (whole := substituted(round_through_, x, rounding, low, high)) is not None:
        return whole
    y = x.detach()
    if rounding == "away":
        y = y + 0.5 * y.sign()
    y = y.round() if rounding == "even" else y.floor() if rounding == "floor" else y.trunc()
    if low is None:
        return straight_through(y, x)
    clamped = y.clamp(low, high)
    return straight_through(clamped, torch.where(clamped == y, x, 0.0))


def shift_(x: Tensor, amount: Tensor | float) -> Tensor:
    """``x + amount``, which may overwrite ``x``."""
    if not isinstance(amount, Tensor) and not amount:
        return x
    return x.add_(amount) if _is_plain(x) and _is_plain(amount) else x + amount


def scale_(x: Tensor, factor: Tensor | float) -> Tensor:
    """``x * factor``, which may overwrite ``x``."""
    if not isinstance(factor, Tensor) and factor == 1:
        return x
    return x.mul_(factor) if _is_plain(x) and _is_plain(factor) else x * factor


def quantize(
    x: Tensor,
    factor: Tensor | float,
    zero: Tensor | float = 0.0,
    low: float = -128,
    high: float = 127,
    rounding: Rounding = "away",
) -> Tensor:
    """The codes ``clamp(round(x * factor + zero))``, as floats. See ``CPUFloatToInt8.cpp``.

    >>> quantize(torch.tensor([-0.25, 0.3, 99.0]), 2.0).tolist()
    [-1.0, 1.0, 127.0]
    """
    return round_through_(shift_(x.float() * factor, zero), rounding, low, high).to(x.dtype)


def dequantize(codes: Tensor, scale: Tensor | float, zero: Tensor | float = 0.0) -> Tensor:
    """``(codes - zero) * scale``. See ``source/backend/cpu/CPUInt8ToFloat.cpp``."""
    return scale_(codes.float() - zero, scale).to(codes.dtype)


def fake_quantize(
    x: Tensor, scale: float, zero: float, low: float, high: float, rounding: Rounding = "away"
) -> Tensor:
    """Move ``x`` to the nearest point of a :class:`Grid`: MNN's cast to int8 and back.

    >>> fake_quantize(torch.tensor([-0.25, 0.3, 99.0]), 0.5, 0, -127, 127).tolist()
    [-0.5, 0.5, 63.5]
    """
    if (whole := substituted(fake_quantize, x, Grid(scale, zero, low, high), rounding)) is not None:
        return whole
    codes = round_through_(shift_(x.float() * reciprocal(scale), zero), rounding, low, high)
    return scale_(shift_(codes, -zero), scale).to(x.dtype)


def to_steps(x: Tensor, scale: float) -> Tensor:
    """For ``x`` on a grid, its codes less the zero point, as float32."""
    return round_through_(x.float() * reciprocal(scale), "even")


def as_integers(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Float codes in their own type. The importer looks behind this call, so it only runs where needed."""
    return codes.to(dtype)


class Float32Buffers(nn.Module):
    """A module whose buffers follow its device but stay float32: float16 cannot hold their range."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = self._buffers[name]
            if old is not None and new is not None and new.dtype != old.dtype:
                self._buffers[name] = old.to(new.device)
        return self


class _Cast(Float32Buffers):
    scale: Tensor
    zero: Tensor

    def __init__(self, scale: Tensor, zero: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("zero", zero, persistent=False)


class FloatToInt8(_Cast):
    """Module form of :func:`quantize`. ``scale`` multiplies; it and ``zero`` broadcast against the input."""

    def __init__(self, scale: Tensor, zero: Tensor, low: int = -128, high: int = 127) -> None:
        super().__init__(scale, zero)
        self.low, self.high = low, high

    def forward(self, x: Tensor) -> Tensor:
        return quantize(x, self.scale, self.zero, self.low, self.high)

    def extra_repr(self) -> str:
        return f"scales={self.scale.numel()}, low={self.low}, high={self.high}"


class Int8ToFloat(_Cast):
    """Module form of :func:`dequantize`."""

    def forward(self, codes: Tensor) -> Tensor:
        return dequantize(codes, self.scale, self.zero)

    def extra_repr(self) -> str:
        return f"scales={self.scale.numel()}"


class QuantizedConstant(_Cast):
    """A stored integer tensor as a ``weight`` in real units, which each call puts back on its grid."""

    weight: nn.Parameter

    def __init__(self, scale: Tensor, zero: Tensor, low: int, high: int) -> None:
        super().__init__(scale, zero)
        self.low, self.high = low, high

    def codes(self) -> Tensor:
        """The integers that ``weight`` is stored as, in float32."""
        steps = self.weight.float() / torch.where(self.scale == 0, 1.0, self.scale)
        return round_through_(steps + self.zero, "even", self.low, self.high)

    def forward(self) -> Tensor:
        return dequantize(self.codes(), self.scale, self.zero).to(self.weight.dtype)

    def extra_repr(self) -> str:
        return f"{list(self.weight.shape)}, low={self.low}, high={self.high}"


def _is_plain(x: Tensor | float) -> bool:
    """Whether nothing is recording what happens to ``x``."""
    return not isinstance(x, Tensor) or (not x.requires_grad and (is_eager(x) or is_frozen()))
