"""What MNN's convolutions need around torch's own."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ...support.gradients import straight_through
from ...support.sizes import maximum
from ...support.tracing import known


def same_padding(size: int, span: int, stride: int) -> tuple[int, int]:
    """The (before, after) that give ``ceil(size / stride)`` windows of ``span`` elements.

    Where the stride exceeds the span these can be negative: MNN centres the windows, while TensorFlow
    starts them at the first element. See ``source/core/ConvolutionCommon.cpp``.

    >>> same_padding(8, 3, 2), same_padding(8, 1, 4)
    ((0, 1), (-1, -2))
    """
    needed = span - 1 - (size - 1) % stride
    before = needed // 2 if span >= stride else _half(needed)
    return before, needed - before


def pad_same(x: Tensor, spans: Sequence[int], strides: Sequence[int], value: float = 0.0) -> Tensor:
    """Pad the last axes of ``x`` by :func:`same_padding`.

    >>> import torch
    >>> pad_same(torch.ones(1, 4), [3], [2]).tolist()
    [[1.0, 1.0, 1.0, 1.0, 0.0]]
    """
    amounts: list[int] = []
    for axis in range(-1, -1 - len(spans), -1):
        amounts += same_padding(x.shape[axis], spans[axis], strides[axis])
    return x if all(known(amount == 0) for amount in amounts) else F.pad(x, amounts, value=value)


def as_pixels(x: Tensor) -> Tensor:
    """View the rows of (N, C) as one-pixel images: (N, C, 1, 1)."""
    return x[..., None, None]


def quantize_input(x: Tensor, scale: float, low: int, high: int) -> Tensor:
    """``x * scale``, clamped and rounded half away from zero. Gradients pass straight through the rounding.

    >>> import torch
    >>> quantize_input(torch.tensor([0.25, -0.75, 9.0]), 2.0, -8, 7).tolist()
    [1.0, -2.0, 7.0]
    """
    x = (x * scale).clamp(low, high)
    return straight_through((x + 0.5 * x.sign()).trunc(), x)


def span(kernel: int, dilation: int) -> int:
    """The extent of a dilated kernel."""
    return (kernel - 1) * dilation + 1


def centring_margin(size: int, kernel: int, stride: int, wanted: int) -> int:
    """What a "SAME" deconvolution cuts from the start of its result. MNN leaves dilation out of this."""
    return _half((size - 1) * stride + kernel - wanted)


def trailing_margin(size: int, span: int, stride: int, before: int, wanted: int) -> int:
    """What a deconvolution cuts from the end of its result to make it ``wanted`` long."""
    return (size - 1) * stride + span - before - wanted


def extension(margin: int, stride: int) -> int:
    """How many zeros a deconvolution's input needs at one end for its result to cover a negative margin."""
    return (maximum(-margin, 0) + stride - 1) // stride


def trim(margin: int, stride: int) -> int:
    """The pad amount, never positive, that applies ``margin`` after :func:`extension`."""
    return -margin - extension(margin, stride) * stride


def _half(n: int) -> int:
    """Half of ``n``, rounded toward zero without a branch that export would freeze."""
    return maximum(n, 0) // 2 - maximum(-n, 0) // 2
