"""A mixture of experts. See ``express/module/MoEModule.cpp``."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...support.internals import in_transform


class MixtureOfExperts(nn.Module):
    """Sends each row of ``x`` to its chosen experts, and adds up their weighted results.

    ``weights`` and ``chosen`` are (..., rows, k). An expert is a module that returns a tuple of one tensor.
    """

    def __init__(self, experts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.experts = nn.ModuleList(experts)

    def forward(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        rows, k = chosen.shape[-2:]
        if torch.compiler.is_compiling() or x.is_meta or in_transform():
            # The choice cannot be read here, so every expert sees every row.
            results = torch.stack([expert(x)[0] for expert in self.experts], 1)
            results = results[torch.arange(rows, device=x.device)[:, None], chosen.reshape(rows, k).long()]
        else:
            order = chosen.reshape(-1).argsort(stable=True)
            counts = torch.bincount(chosen.reshape(-1), minlength=len(self.experts)).tolist()
            if len(counts) > len(self.experts):
                raise IndexError(f"expert {len(counts) - 1} was chosen, but there are {len(self.experts)}")
            batches = zip(self.experts, x[order // k].split(counts), strict=True)
            parts = [expert(batch)[0] for expert, batch in batches if len(batch)]
            results = torch.cat(parts or self.experts[0](x))[order.argsort()].unflatten(0, (rows, k))
        return (results * weights.reshape(rows, k, *[1] * (results.ndim - 2))).sum(1)
