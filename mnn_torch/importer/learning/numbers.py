"""Telling a number that someone wrote down from one that training left, which has all its digits."""

import math

import numpy as np

# GELU's, quick GELU's and SELU's constants.
_FAMOUS = (0.044715, 0.0356774, 1.702, 1.6732632, 1.0507010, 1.7580993)
_SINGLE, _HALF = 2e-7, 5e-4


def digits(value: float, half: bool = False) -> int:
    """The significant digits that it takes to write a float32, or a float16.

    >>> digits(np.float32(0.485)), digits(np.float32(0.73105860))
    (3, 7)
    """
    text = np.format_float_scientific((np.float16 if half else np.float32)(abs(value)), trim="-")
    return len(text.partition("e")[0].replace(".", ""))


def is_formula(value: float, half: bool = False) -> bool:
    """Whether a short formula gives ``value``. Of random float32 numbers, under one in a hundred passes.

    >>> [is_formula(np.float32(x)) for x in (0.5, 1 / 255, 768**-0.5, 0.16667, 1 / 0.229, 0.8317, 0.7310586)]
    [True, True, True, True, True, False, False]
    """
    x = abs(float(value))
    if not 1e-20 < x < 1e4 or (count := digits(x, half)) <= 2:
        return True
    # Some exporters print their constants to five or six digits.
    error = _HALF if half else max(_SINGLE, 0.5 * 10 ** (math.floor(math.log10(x)) + 1 - max(count, 5)) / x)

    def is_short(number: float, most: int) -> bool:
        most = min(most, 1 if half else 2 if error > 2 * _SINGLE else most)
        return abs(number - float(f"{number:.{most - 1}e}")) <= error * number

    def is_size(number: float, power: int) -> bool:
        size = round(number)
        plausible = size <= min(8192, 0.01 / (error * power)) or (size < 2**20 and size.bit_count() == 1)
        return plausible and abs(number - size) <= power * error * number

    logs = (math.pi, math.log(2), math.log(10))
    multiples = (x * 6, x * x * math.pi, *(x * c for c in logs), *(x / c for c in logs))
    return (
        any(abs(x - known) <= error * x for known in _FAMOUS)
        or any(is_size(x**power, abs(power)) for power in (-1, 2, -2, -4))
        or is_short(1 / x, 4)
        or any(is_short(number, 3) for number in (x * 255, x / 255, 1 / (x * 255)))
        or any(is_short(number, 2) for number in multiples)
        or (0.1 < x < 30 and is_short(math.exp(x), 2))
    )


def are_written(values: np.ndarray, half: bool = False) -> bool:
    """Whether each of these numbers has at most four digits, or a formula. Only so many are looked at."""
    if half and values.size < 3:
        return False
    most = 2 if half else 4
    return all(digits(x, half) <= most or is_formula(x, half) for x in values.flat[:32])
