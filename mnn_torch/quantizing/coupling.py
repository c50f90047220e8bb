"""How errors in a layer's output channels add up, or cancel, on their way to the model's outputs."""

import math

import torch
from torch import Tensor

MOST_CHANNELS = 1024
"""The memory grows with the square of their number."""
_DOUBT = 0.2
_IDLE = 0.03


class Coupling:
    """Sums over the data of the products of the channels' gradients."""

    def __init__(self, channels: int) -> None:
        self._products, self._squared_harms = torch.zeros(channels, channels, device="cpu"), 0.0

    def add(self, gradient: Tensor) -> None:
        """Count a gradient that is laid out as (channels, pixels)."""
        self._products += (gradient @ gradient.T).cpu()
        self._squared_harms += float(gradient.square().sum(0).cpu().double().square().sum())

    def sensitivities(self, harm: Tensor) -> Tensor | None:
        """G, such that errors e do the harm eᵀGe, for channels that alone have this ``harm``.

        Correlations are trusted only as far as the pixels that matter outnumber the channels.
        """
        if not 0 < self._squared_harms < math.inf:
            return None
        products, sizes = self._products.double(), harm.double().sqrt()
        pixels = float(products.trace()) ** 2 / self._squared_harms
        roots = products.diagonal().sqrt().clamp(min=1e-30)
        correlations = products / roots / roots[:, None]
        correlations.diagonal().add_(_DOUBT + 2 * len(sizes) / pixels)
        sizes += _IDLE * sizes.mean()  # A channel that was quiet may not stay so.
        return correlations * sizes * sizes[:, None]
