"""Keeping every parameter in the backward pass, which DistributedDataParallel counts on.

A branch that is not taken, a layer that only feeds integers or an output that the loss ignores would
otherwise leave it waiting for a gradient, unless it was given ``find_unused_parameters``.
"""

from typing import Any

import torch
from torch import Tensor, distributed, nn

from ..graph.samples import Outputs
from ..support import tracing


class _Tie(torch.autograd.Function):
    """A copy of a tensor that also leads back to the parameters, with no gradient for them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count


def reaching_all_parameters(model: nn.Module, outputs: Outputs) -> Outputs:
    """``outputs``, tied to all of the model's parameters if this process trains along with others."""
    if not (torch.is_grad_enabled() and distributed.is_available() and distributed.is_initialized()):
        return outputs

    def tie(x: Tensor) -> Tensor:
        return _Tie.apply(x, *model.parameters()) if x.requires_grad and tracing.is_eager(x) else x

    return tuple(map(tie, outputs)) if isinstance(outputs, tuple) else tie(outputs)
