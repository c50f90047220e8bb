"""Rescaling channels, so that those which share a grid or a weight scale lose as little as they can.

Rounding a set of numbers with one step costs (largest)² * (sum of sensitivities). A factor on a channel
moves both, for the activations that hold it and, the other way, for the weights that read it. All of those
costs are minimised together, with a p-norm for the largest: it leaves a channel that matters little well
inside the range, where new data will not clip it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from .channels import FIXED, Channels
from .network import Network, Site
from .survey import Use, Values

_NORM = 6
_DEVIATIONS = 4
_ROUNDS = 40
_IDLE = 0.03
_LIMIT = 256.0
_RELU6_MARGIN = 1.25


class Cost(NamedTuple):
    """The error of rounding some rows of numbers, each with a step of its own. Doubles on the CPU."""

    labels: Tensor
    """(groups, channels)."""
    powers: Tensor
    """(groups, rows, channels): the sum of the p-th powers of the magnitudes."""
    rows: Tensor
    """(groups, rows): sensitivities."""
    columns: Tensor
    """(groups, channels): sensitivities."""
    sign: int
    """1 if a factor multiplies the numbers, and -1 if it divides them."""


def grid_cost(members: Iterable[fx.Node], values: Mapping[fx.Node, Values], channels: Channels) -> Cost:
    """Of the tensors that share one int8 grid."""
    labels, ends, harms = [], [], []
    for node in members:
        seen = values[node]
        fixed = torch.full(seen.harm.shape, FIXED, device="cpu")
        own = channels.watched[node][1] if node in channels.watched else fixed
        labels.append(own if own.shape == fixed.shape else fixed)
        extremes = torch.cat([seen.lows, seen.highs, seen.likely(_DEVIATIONS)], 1)
        ends.append(torch.stack([extremes.amax(1), -extremes.amin(1)]).clamp(min=0))
        harms.append(seen.harm)
    powers = torch.cat(ends, 1).double()[None] ** _NORM
    rows = powers.new_full((1, 2), 1.5 / 255**2)
    return Cost(torch.cat(labels)[None], powers, rows, torch.cat(harms).double()[None], 1)


def weight_cost(site: Site, use: Use, bits: int, channels: Channels) -> Cost:
    """Of a layer's weights. Compensation takes back about half of their rounding errors."""
    labels = channels.reads[site.node].view(site.groups, -1)
    weight = site.matrix.cpu().unflatten(2, (labels.shape[1], -1))
    powers = torch.cat([(part.double().abs() ** _NORM).sum(3) for part in weight.split(256, 1)], 1)
    rows = use.harm.double().view(site.groups, -1) * weight.shape[3] / (2**bits - 1) ** 2
    return Cost(labels, powers, rows, use.energy.double().view(labels.shape), -1)


def choose_factors(costs: Sequence[Cost], channels: Channels, peaks: Mapping[fx.Node, Tensor]) -> Tensor:
    """A factor for each label. ``peaks`` has the largest outputs of the layers that end in a ReLU6."""
    factors = torch.ones(channels.count, dtype=torch.float64, device="cpu")
    low, high = factors / _LIMIT, factors * _LIMIT
    for node, peak in peaks.items():
        # The grid's end does the clipping: it may come before 6 in the old units, but never after.
        low[channels.writes[node]] = 1
        room = (6 / (_RELU6_MARGIN * peak.double())).clamp(1, _LIMIT)
        high.scatter_reduce_(0, channels.writes[node], room, "amin")
    low[FIXED] = high[FIXED] = 1
    costs = [cost for cost in costs if cost.labels.shape[1] > 1]
    for _ in range(_ROUNDS):
        up, down = torch.zeros_like(factors), torch.zeros_like(factors)
        for labels, powers, rows, columns, sign in costs:
            own = factors[labels] ** sign
            sums = (powers @ own[..., None] ** _NORM)[..., 0].clamp(min=1e-300)
            steps, noise = rows * sums ** (2 / _NORM), columns / own**2
            widening = ((steps / sums)[:, None] @ powers)[:, 0] * own**_NORM * noise.sum(1, True)
            drowning = steps.sum(1, True) * noise
            # A channel that the data never stirred has no slope either way, and so stays where it is.
            idle = _IDLE * drowning.mean(1, True)
            (down if sign > 0 else up).index_add_(0, labels.flatten(), (widening + idle).flatten())
            (up if sign > 0 else down).index_add_(0, labels.flatten(), (drowning + idle).flatten())
        change = (up / down).nan_to_num(1, 1, 1) ** (1 / (_NORM + 2))
        factors = (factors * change.clamp(0.5, 2)).clamp(low, high)
    return factors.float()


def rescale(network: Network, channels: Channels, factors: Tensor) -> None:
    """Put the factors into the layers' weights."""
    for node, labels in channels.writes.items():
        layer = network.module_of(node)
        assert layer is not None
        weight = layer.get_parameter("weight")
        before, after = (factors[x].to(weight.device) for x in (channels.reads[node], labels))
        groups = len(weight) if weight.ndim == 1 else getattr(layer, "groups", 1)
        blocks = weight.view(groups, len(weight) // groups, len(before) // groups, -1)
        blocks.mul_(after.view(groups, -1, 1, 1)).div_(before.view(groups, 1, -1, 1))
        if isinstance(bias := getattr(layer, "bias", None), Tensor):
            bias.mul_(after)
