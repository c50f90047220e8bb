"""Stft."""

from ...format.schema import OpType, StftParam
from ...ops import spectrum
from ..builder import Builder
from ..registry import lowers
from ..values import Value


@lowers(OpType.Stft)
def stft(b: Builder, p: StftParam, signal: Value, step: Value, window: Value) -> Value:
    b.freeze(window)
    # Despite its name, the field "abs" asks for one side of the spectrum.
    return b.call(spectrum.stft, signal, b.ints(step)[0], window, p.abs, rank=4)
