"""Scales of int8 activations that training can move."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ...support.devices import without_autocast
from ...support.gradients import straight_through
from .convolution import Int8Conv2d
from .rounding import Float32Buffers, Rounding, dequantize, quantize, round_through_, to_steps


class ActivationScales(Float32Buffers):
    """Gives ``initial * exp(log_factor)``. So one learning rate suits them all, and none changes its sign."""

    initial: Tensor

    def __init__(self, initial: Tensor) -> None:
        super().__init__()
        self.register_buffer("initial", initial, persistent=False)
        self.log_factor = nn.Parameter(torch.zeros_like(initial))

    def forward(self) -> Tensor:
        return self.at(self.log_factor)

    def at(self, log_factor: Tensor) -> Tensor:
        return self.initial * log_factor.float().exp()

    def extra_repr(self) -> str:
        return str(len(self.initial))


def snap(
    x: Tensor, scale: Tensor, zero: float, low: float, high: float, rounding: Rounding = "away"
) -> Tensor:
    """:func:`~.rounding.fake_quantize` with a scale that has a gradient."""
    return dequantize(quantize(x.float(), scale.reciprocal(), zero, low, high, rounding), scale, zero).to(
        x.dtype
    )


class LearnedInt8Conv2d(Int8Conv2d):
    """An int8 layer that is given the scales of its input and output in each call. Its grids follow them."""

    def forward(self, x: Tensor, source: Tensor | float, target: Tensor | float) -> Tensor:  # type: ignore[override]
        assert self.output_grid is not None
        numbers = [scale.item() if isinstance(scale, Tensor) else scale for scale in (source, target)]
        self.input_grid = replace(self.input_grid, scale=numbers[0])
        self.output_grid = grid = replace(self.output_grid, scale=numbers[1])
        with without_autocast(x):
            codes = self._codes(to_steps(x, self.input_grid.scale), self.integers(), grid)
        if isinstance(target, Tensor):  # The input's scale has its gradient from where the input was rounded.
            codes = codes + straight_through(codes.new_zeros(()), grid.scale / target) * (
                codes.detach() - grid.zero
            )
        return dequantize(round_through_(codes, "away", grid.low, grid.high), target, grid.zero).to(x.dtype)
