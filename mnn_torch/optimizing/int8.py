"""Int8 layers whose weights will not change again."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.quantized.convolution import Int8Conv2d, Integers
from ..support.tracing import is_frozen, stored
from .forms import product, windows_of

_FEWEST_TAPS = 24


class FrozenInt8Conv2d(Int8Conv2d):
    """It rounds its weights once and, when compiled, multiplies real int8 numbers where that is faster."""

    rounded: Integers

    def integers(self) -> Integers:
        return self.rounded

    def _sums(self, steps: Tensor, weight: Tensor, start: Tensor) -> Tensor:
        if not is_frozen():
            return super()._sums(steps, weight, start)
        pixels = steps.permute(0, 2, 3, 1)
        if self.groups != 1:
            return super()._sums(stored(pixels).permute(0, 3, 1, 2), weight, start)
        geometry: Any = self.kernel_size, self.stride, self.padding, self.dilation
        patches, matrix = windows_of(stored(pixels), *geometry), weight.permute(2, 3, 1, 0).flatten(0, 2)
        if not self._fits_int8():
            return (product(stored(patches).flatten(3), matrix.contiguous()) + start).permute(0, 3, 1, 2)
        zero = self.input_grid.zero
        codes = stored((patches + zero).to(torch.int8)).view(-1, len(matrix))
        sums = torch._int_mm(codes, matrix.to(torch.int8).contiguous()).view(*patches.shape[:3], -1)
        return ((sums + (start - zero * matrix.sum(0)).int()).float()).permute(0, 3, 1, 2)

    def _fits_int8(self) -> bool:
        """Without VNNI, torch's integer product is slower than the float one, which is just as exact."""
        grid, weight = self.input_grid, self.rounded.weight
        ends = grid.low, grid.high, grid.zero, *self.weight_range
        fits = self.form != "tflite" and all(end == int(end) and -128 <= end <= 127 for end in ends)
        return fits and weight.shape[1:].numel() >= _FEWEST_TAPS and torch.cpu._is_vnni_supported()


def freeze(model: nn.Module) -> None:
    """Turn each plain int8 convolution of a private copy of a model into its frozen form."""
    for layer in model.modules():
        if type(layer) is Int8Conv2d:
            vars(layer)["rounded"], layer.__class__ = layer.integers(), FrozenInt8Conv2d
