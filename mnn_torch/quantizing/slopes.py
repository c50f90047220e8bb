"""Turning round the channels of a PReLU whose slope is steeper than 1.

``prelu(-x, 1 / a)`` is ``prelu(x, a) / -a``, and the layers on both sides can undo those factors. A rectifier
that only shrinks its input fits on the same int8 scale, where it passes its steeper side on without rounding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .channels import FIXED, find_channels
from .equalizing import rescale
from .network import Network


def turn_steep_slopes(network: Network, inputs: Sequence[Tensor]) -> None:
    """Do so wherever nothing else minds the sign."""
    layers = {
        node: layer
        for node in network.program.graph.nodes
        if type(layer := network.module_of(node)) is nn.PReLU and (layer.weight.abs() > 1).any()
    }
    if not layers:
        return
    channels = find_channels(network, inputs, set(), signed=True)
    rectifiers = [node for node in channels.writes if type(network.module_of(node)) is nn.PReLU]
    sides = {node: torch.stack([channels.reads.pop(node), channels.writes.pop(node)]) for node in rectifiers}
    uses = torch.zeros(channels.count, dtype=torch.int64, device="cpu")
    for labels in sides.values():
        uses += torch.bincount(labels.flatten(), minlength=channels.count)
    factors = torch.ones(channels.count, device="cpu")
    slopes = {}
    for node in layers.keys() & sides.keys():
        slope, labels = layers[node].weight.cpu(), sides[node]
        turned = (slope.abs() > 1) & ((uses[labels] == 1) & (labels != FIXED)).all(0)
        factors[labels[0, turned]], factors[labels[1, turned]] = -1, -1 / slope[turned]
        slopes[layers[node]] = torch.where(turned, 1 / slope, slope)

    def turn() -> None:
        for layer, slope in slopes.items():
            layer.weight.copy_(slope)
        rescale(network, channels, factors)

    network.keeps_outputs(turn, inputs)
