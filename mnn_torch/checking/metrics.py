"""How far apart two results are."""

import math

import torch
from torch import Tensor, fx, nn

from ..ops import quantized


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of the largest finite expected magnitude.

    It is infinite if the shapes differ, or if only one of the two has a NaN or an infinity somewhere.

    >>> relative_error(torch.tensor([1.0, -3.0, math.nan]), torch.tensor([1.0, -4.0, math.nan]))
    0.25
    """
    if actual.shape != expected.shape:
        return math.inf
    dtype = torch.float32 if expected.is_floating_point() else torch.float64
    actual, expected = (x.detach().cpu().to(dtype) for x in (actual, expected))  # MPS has no float64.
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return 0.0
    difference = (actual - expected)[~same].abs().nan_to_num(math.inf, math.inf).max()
    return float(difference) / (float(expected.nan_to_num(0, 0, 0).abs().max()) or 1.0)


def rounds_activations(model: nn.Module) -> bool:
    """Whether the model has int8 activations, where the last bit of a sum can change a rounding."""
    graphs = [module.graph for module in model.modules() if isinstance(module, fx.GraphModule)]
    parts = [*model.modules(), *(node.target for graph in graphs for node in graph.nodes)]
    return any((getattr(part, "__module__", None) or "").startswith(quantized.__name__) for part in parts)
