"""Convolution with integer weights on integer activations."""

from typing import Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...support.devices import divide, without_autocast
from ...support.sizes import fixed_float32
from ...support.substitutes import substituted
from ...support.tracing import exporting_onnx
from .rounding import Float32Buffers, Grid, round_through_, scale_, shift_, to_steps

Form = Literal["float_bias", "integer_bias", "tflite"]
"""How the file stores a layer: with ``quanParameter``, with ``symmetricQuan`` alone, or as TFLite's uint8."""

_UNSIGNED = 128  # MNN's x86 kernels add this to every activation, and its share comes back off in floats.
_LARGEST_BIAS = 2**30


class Integers(NamedTuple):
    """A layer's weights as it computes with them. Every tensor is float32."""

    weight: Tensor
    """Whole numbers."""
    scale: Tensor
    """The real size of one unit of ``weight``, for each output channel."""
    bias: Tensor
    """In the "float_bias" form real, and otherwise whole units of the accumulator."""


class Int8Conv2d(Float32Buffers, nn.Conv2d):
    """A convolution from real values on ``input_grid`` to real values on ``output_grid``.

    ``weight`` and ``bias`` are ordinary parameters in real units. Each call rounds the weights to multiples
    of ``weight_scale`` within ``weight_range``; a filter that has outgrown the range gets a larger scale.
    A fused ReLU is the lower end of ``output_grid``, and without that grid the result is not rounded.
    ``depthwise`` picks MNN's other kernel, which adds the bias as an integer.
    See ``source/backend/cpu/CPUConvolution.cpp`` and ``x86_x64/avx/GemmInt8.cpp``.

    >>> layer = Int8Conv2d(1, 1, 1, input_grid=Grid(0.5), output_grid=Grid(0.25))
    >>> _ = layer.load_state_dict({"weight": torch.full((1, 1, 1, 1), 0.3), "bias": torch.zeros(1)})
    >>> layer(torch.tensor([[[[1.0, -2.0, 500.0]]]])).tolist()
    [[[[0.25, -0.5, 31.75]]]]
    """

    weight_scale: Tensor

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # peft builds an adapter's layers by calling the class of the layer that it wraps.
        if args and "input_grid" not in kwargs:
            raise ValueError(
                "an int8 convolution needs an input_grid. It cannot take an adapter such as peft's LoRA, "
                "whose result would be added after the layer's rounding and fused ReLU, and so would change "
                "when merged: train the layer's own weight, or adapt the float model and quantise that"
            )
        return super().__new__(cls)

    def __init__(
        self,
        *args: Any,
        input_grid: Grid,
        output_grid: Grid | None,
        weight_scale: Tensor | None = None,
        weight_range: tuple[int, int] = (-127, 127),
        form: Form = "float_bias",
        depthwise: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.input_grid, self.output_grid = input_grid, output_grid
        self.weight_range, self.form, self.depthwise = weight_range, form, depthwise
        if weight_scale is None:
            weight_scale = self.weight.new_zeros(self.out_channels, dtype=torch.float32)
        self.register_buffer("weight_scale", weight_scale, persistent=False)

    def integers(self) -> Integers:
        """The weights and bias as they stand, rounded as in ``forward`` and as a saved file holds them."""
        weight = self.weight.float()
        bias = weight.new_zeros(weight.shape[0]) if self.bias is None else self.bias.float()
        if self.form == "integer_bias" and self.output_grid is not None:
            bias = bias + self.output_grid.zero
        scale = self._fitting_scale(weight.detach(), bias.detach())
        divisor = torch.where(scale == 0, 1.0, scale)
        limits = self.weight_range if self.form == "tflite" else ()
        weight = round_through_(weight / divisor.view(-1, 1, 1, 1), "even", *limits)
        if self.form != "float_bias":
            bias = round_through_(bias / (divisor * self.input_grid.scale), "even")
        return Integers(weight, scale, bias)

    def real_bias(self) -> Tensor:
        """The bias of :meth:`integers` in the output's real units."""
        _, scale, bias = self.integers()
        if self.form == "float_bias":
            return bias
        holds_zero = self.form == "integer_bias" and self.output_grid is not None
        return bias * scale * self.input_grid.scale - (self.output_grid.zero if holds_zero else 0)  # type: ignore[union-attr]

    def forward(self, x: Tensor) -> Tensor:
        if (whole := substituted(Int8Conv2d, self, x)) is not None:
            return whole
        grid = self.output_grid
        with without_autocast(x):
            steps = x.float() if self.form == "integer_bias" else to_steps(x, self.input_grid.scale)
            y = self._codes(steps, self.integers(), grid or Grid())
        if grid is None:
            return y.to(x.dtype)
        y = round_through_(y, "away", grid.low, grid.high)
        return scale_(shift_(y, -grid.zero), grid.scale).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, input_grid={self.input_grid}, output_grid={self.output_grid}"

    def _fitting_scale(self, weight: Tensor, bias: Tensor) -> Tensor:
        # A uint8 range may end at its zero point, and no scale would fit a weight beyond that end.
        low, high = self.weight_range
        low, high = (min(low, -16), max(high, 16)) if self.form == "tflite" else (low, high)
        rows = weight.flatten(1)
        needed = torch.maximum(divide(rows.amax(1), high + 0.49), divide(rows.amin(1), low - 0.49))
        if self.form != "float_bias":
            needed = torch.maximum(needed, divide(bias.abs(), _LARGEST_BIAS * self.input_grid.scale))
        if self.form == "tflite":
            needed = needed.max()
        return torch.where(needed > self.weight_scale.abs(), needed * (1 + 0.49 / high), self.weight_scale)

    def _codes(self, steps: Tensor, integers: Integers, target: Grid) -> Tensor:
        """The output's codes before rounding. Sums of whole float32 numbers are exact up to 2**24."""
        weight, scale, bias = integers
        source = self.input_grid
        ratio = fixed_float32(source.scale / target.scale)
        if self.form == "tflite":
            return shift_(scale_(self._sums(steps, weight, bias), _channels(scale * ratio)), target.zero)
        if self.depthwise:
            if self.form == "float_bias":
                scale = torch.where(scale.abs() < 1e-6, 1e-6, scale)
                bias = round_through_(bias / (scale * source.scale), "trunc")
                scale = scale * ratio
                bias = bias + (torch.full_like(scale, target.zero) / scale).trunc()
            return scale_(self._sums(steps, weight, bias), _channels(scale))
        totals, offset = weight.detach().sum((1, 2, 3)), source.zero + _UNSIGNED
        y = scale_(self._sums(steps, weight, totals * offset), _channels(scale))
        if self.form == "integer_bias":
            return shift_(y, _channels((bias - totals * offset) * scale))
        bias = divide(bias - totals * scale * offset * source.scale, target.scale) + target.zero
        return shift_(scale_(y, ratio), _channels(bias))

    def _sums(self, steps: Tensor, weight: Tensor, start: Tensor) -> Tensor:
        sums = F.conv2d(steps, weight, start, self.stride, self.padding, self.dilation, self.groups)
        # ONNX Runtime would fold the next scale into the weights, and its sums would no longer be exact.
        return sums.clamp(-(2.0**100), 2.0**100) if exporting_onnx() else sums


def _channels(vector: Tensor) -> Tensor:
    return vector.view(-1, 1, 1)
