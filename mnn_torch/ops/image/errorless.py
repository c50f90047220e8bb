"""Float32 sums and products with what their rounding lost, for graphs that go where float64 is not."""

from torch import Tensor

_SPLITTER = 2.0**12 + 1


def two_sum(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """``a + b`` and its rounding error, by Knuth's method."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def two_product(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """``a * b`` and its rounding error, by Dekker's method."""
    product, (a_high, a_low), (b_high, b_low) = a * b, _halves(a), _halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    scaled = x * _SPLITTER
    high = scaled - (scaled - x)
    return high, x - high
