"""Fitting the layers in order, each to the inputs that the already quantised layers before it give.

The target is always the float model's result, so a layer also takes back what it can of the earlier errors.
"""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..format.weights import Codes
from ..model.module import Model
from ..ops.quantized.convolution import Int8Conv2d
from ..saving.solver import Scheme, round_weights
from .data import Sample
from .network import Network, Site, flat, untie
from .pairs import Pairs, Rows
from .survey import Use

_WIDEST = 4608
"""Wider filters are fitted in parts, since the work grows with the cube of the width."""
_LIGHTEST, _HEAVIEST = 0.5, 8


class Fit(NamedTuple):
    """A layer's new numbers."""

    codes: Codes
    bias: np.ndarray
    harm: float
    """The squared error of the model's outputs that the rounding of its weights is estimated to cause."""


def fit_layers(
    network: Network,
    draft: Model,
    chunks: Sequence[Sample],
    uses: Mapping[Site, Use],
    schemes: Mapping[Site, Scheme],
    advance: Callable[[], None],
) -> dict[Site, Fit]:
    """Fit the layers of ``draft``, a copy of the network that has its final grids, and update them."""
    pairs, fits = Pairs(network, draft, chunks, {site.name for site in schemes}), {}
    for site in network.sites:
        if site in schemes:
            layer, use = draft.get_submodule(site.name), uses[site]
            untie(layer)
            seen = _moments(site, pairs.advance(site, use.rows), use)
            fits[site] = _fit(site, layer, seen, use, schemes[site])
        advance()
    return fits


class _Moments(NamedTuple):
    """Of a layer's quantised inputs, and of the shortfall in its outputs. Doubles on the CPU."""

    rows: Tensor
    """How many rows of equal weight they amount to."""
    inputs: Tensor
    shortfall: Tensor
    covariances: list[Tensor]
    """Of each part of the inputs."""
    cross: Tensor
    chance: Tensor
    """The difference that ``cross`` shows between two halves of the data."""


def _moments(site: Site, chunks: Iterable[Rows], use: Use) -> _Moments:
    matrix, sums, centre = site.matrix, list[Tensor](), None
    width = -(-matrix.shape[2] // -(-matrix.shape[2] // _WIDEST))
    typical = torch.cat(use.weights, 1).mean(1, True).nan_to_num(0) / statistics.fmean(use.shares)
    for index, ((given, shortfall), harm, share) in enumerate(
        zip(chunks, use.weights, use.shares, strict=True)
    ):
        # A pixel counts by its effect on the outputs, but none is ignored and none takes over.
        effect = (harm / typical).nan_to_num(0).clamp(max=_HEAVIEST)
        weight = (effect + _LIGHTEST * share).to(given)[..., None]
        centre = given.mean(1, True).nan_to_num(0) if centre is None else centre  # For float32's sake.
        x = given - centre
        weighted = (x * weight).mT
        terms = [weight.sum(1, True), weighted.sum(2, True), (shortfall * weight).sum(1, True)]
        terms.append(weighted @ shortfall)
        terms += [*(term * (-1) ** index for term in terms), weight.square().sum(1, True)]
        terms += [a @ b for a, b in zip(weighted.split(width, 1), x.split(width, 2), strict=True)]
        sums = [total.add_(term) for total, term in zip(sums, terms, strict=True)] if sums else terms
    assert centre is not None
    total, *rest = (x.cpu().double() for x in sums)
    mean, shortfall, cross, *signed, squares = (x / total.clamp(min=1e-30) for x in rest[:8])
    parts = zip(rest[8:], mean.split(width, 1), strict=True)
    covariances = [part / total.clamp(min=1e-30) - m @ m.mT for part, m in parts]
    chance = signed[3] - mean @ signed[2] - (signed[1] - signed[0] * mean) @ shortfall
    rows, inputs = (total / squares).nan_to_num(1), mean + centre.cpu().mT
    return _Moments(rows, inputs, shortfall, covariances, cross - mean @ shortfall, chance)


def _fit(site: Site, layer: nn.Module, seen: _Moments, use: Use, scheme: Scheme) -> Fit:
    assert site.module.bias is not None
    before, old_bias = site.matrix.cpu().mT, site.module.bias.cpu().view(site.groups, 1, -1)
    covariances = [_damped(part, seen, before.shape[1]) for part in seen.covariances]
    ideal = before + _correction(covariances, seen, use.harm.view(site.groups, 1, -1)).float()
    finest = _finest(layer, old_bias[:, 0], ideal)
    sensitivities = use.coupling.sensitivities(use.harm) if use.coupling else None
    rounded, errors = round_weights(ideal, covariances, scheme, finest, sensitivities=sensitivities)
    weight = rounded.weights()
    bias = old_bias + seen.shortfall + seen.inputs.mT @ (before - weight).double()
    layer.get_parameter("weight").copy_(weight.mT.reshape(layer.get_parameter("weight").shape))
    layer.get_parameter("bias").copy_(bias.flatten().float())
    if isinstance(layer, Int8Conv2d):
        layer.weight_scale.copy_(rounded.scale.flatten())
    return Fit(rounded.stored(scheme), flat(bias), float(errors.flatten() @ use.harm))


def _damped(covariance: Tensor, seen: _Moments, depth: int) -> Tensor:
    """Trust the correlations only as far as the number of rows supports them.

    A channel that was quiet may not stay so, and must not take on the errors of the others.
    """
    variances = covariance.diagonal(0, 1, 2).clamp(min=0)
    doubt = 1e-3 + 0.3 * depth / seen.rows[:, 0]
    floor = 0.02 * variances.mean(1, True) + 1e-6 * seen.inputs.square().mean(1) + 1e-30
    return covariance + torch.diag_embed(doubt * variances + floor)


def _correction(covariances: Sequence[Tensor], seen: _Moments, harm: Tensor) -> Tensor:
    """The least-squares change of the weights, shrunk by the share of its gain that is only chance."""
    sides = torch.cat([seen.cross, seen.chance], 2)
    parts = zip(sides.split(covariances[0].shape[1], 1), covariances, strict=True)
    solved = torch.cat([torch.cholesky_solve(side, torch.linalg.cholesky(part)) for side, part in parts], 1)
    gain, chance = (float((x * harm).sum()) for x in (solved * sides).sum(1, True).chunk(2, 2))
    return solved.chunk(2, 2)[0] * (max(1 - chance / gain, 0) if gain > 0 else 0) / len(covariances)


def _finest(layer: nn.Module, bias: Tensor, ideal: Tensor) -> Tensor:
    """The smallest scale for each filter. MNN's depthwise kernel counts its bias in units of it."""
    if not isinstance(layer, Int8Conv2d) or layer.output_grid is None:
        return (ideal.abs().amax(1) * 2**-20).clamp(min=1e-30)
    # A finer step could not move the output: the filter is dead, and zeros pack smaller.
    source, target = layer.input_grid.scale, layer.output_grid.scale
    finest = torch.full_like(bias, target / source * 2**-16 / ideal.shape[1] ** 0.5)
    return finest.maximum(bias.abs() / source * 2**-22).clamp(min=1.01e-6) if layer.depthwise else finest
