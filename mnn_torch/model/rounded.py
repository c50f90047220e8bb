"""Float layers whose weights stay on the few values that a file can store, while they are trained."""

import copy
from typing import Any, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.quantized.rounding import Float32Buffers
from ..support.gradients import straight_through

M = TypeVar("M", bound=nn.Module)


class RoundedWeights(Float32Buffers):
    """Each call rounds ``weight`` to ``code * weight_scale + weight_offset``; gradients pass through.

    The scales split the flat weights into equal runs, and the codes lie within ``weight_range``.
    """

    weight: Tensor
    weight_scale: Tensor
    weight_offset: Tensor
    weight_range: tuple[int, int]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # peft builds an adapter's layers by calling the class of the layer that it wraps.
        if args or kwargs:
            raise ValueError(
                "a layer that keeps its weights rounded cannot take an adapter such as peft's LoRA, which "
                "merging would round away: train its own weight, or save the model and adapt the loaded file"
            )
        return super().__new__(cls)

    def rounded(self, weight: Tensor) -> Tensor:
        """``weight`` as a saved file holds it, in float32."""
        scale, offset = self.weight_scale[:, None], self.weight_offset[:, None]
        steps = (weight.detach().float().reshape(len(scale), -1) - offset) / torch.where(
            scale == 0, 1.0, scale
        )
        return (steps.round().clamp(*self.weight_range) * scale + offset).reshape(weight.shape)

    def _weight(self) -> Tensor:
        weight = self.weight
        return straight_through(self.rounded(weight).to(weight.dtype), weight)

    def extra_repr(self) -> str:
        low, high = self.weight_range
        return f"{super().extra_repr()}, bits={(high - low).bit_length()}"


class RoundedConv2d(RoundedWeights, nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self._weight(), self.bias, self.stride, self.padding, self.dilation, self.groups)


class RoundedConvTranspose2d(RoundedWeights, nn.ConvTranspose2d):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return F.conv_transpose2d(x, self._weight(), self.bias, *settings)  # type: ignore[arg-type]


class RoundedLinear(RoundedWeights, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self._weight(), self.bias)


ROUNDED: dict[type[nn.Module], type[nn.Module]] = {
    nn.Conv2d: RoundedConv2d,
    nn.ConvTranspose2d: RoundedConvTranspose2d,
    nn.Linear: RoundedLinear,
}


def with_stock_layers(model: M) -> M:
    """``model``, or if it has such layers a copy in which torch's own hold their rounded weights."""
    stock = {kind: plain for plain, kind in ROUNDED.items()}
    if not any(type(layer) in stock for layer in model.modules()):
        return model
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, RoundedWeights) and type(layer) in stock:
            layer.weight.data = layer.rounded(layer.weight).to(layer.weight.dtype)
            del layer.weight_scale, layer.weight_offset, layer.weight_range
            layer.__class__ = stock[type(layer)]  # type: ignore[assignment]
    return model
