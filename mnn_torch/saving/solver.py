"""Rounding a layer's weights so that its outputs, and not the weights themselves, change least.

With H the covariance of the layer's inputs, a filter that is off by e has the squared error eᵀHe. Weights are
rounded one at a time, and each error is pushed onto the weights that are still free, as in GPTQ. Several
grids are tried for each filter; then the integers and the grid are improved in turn.

Errors in different filters can cancel too. With G the products of the outputs' gradients, errors E do the
harm trace(EᵀHEG), and the same push works from filter to filter.

Everything here is on the CPU, and laid out as (groups, weights of a filter, filters).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..format.scales import candidate_ends
from ..format.weights import Codes

_CANDIDATES = 96
_FEWEST, _MOST = 12, 1024
_WORK, _SMALL_WORK = 2**29, 2**19
_PANEL = 64
_ROUNDS = 2
_TURNS = 4


class Scheme(NamedTuple):
    """How a layer's weights are stored."""

    bits: int
    symmetric: bool
    blocks: int = 1
    """The number of scales for each filter."""

    @property
    def limits(self) -> tuple[int, int]:
        top = 2 ** (self.bits - 1) - 1
        return -top - (not self.symmetric), top


class Rounded(NamedTuple):
    """``codes * scale + offset``, with a scale and an offset for each block of each filter."""

    codes: Tensor
    scale: Tensor
    offset: Tensor

    def weights(self) -> Tensor:
        blocks = self.codes.unflatten(1, (self.scale.shape[1], -1))
        return (blocks * self.scale[:, :, None] + self.offset[:, :, None]).flatten(1, 2)

    def stored(self, scheme: Scheme) -> Codes:
        q, scale, offset = (x.mT.flatten().numpy() for x in self)
        return Codes(q.astype(np.int8), scale, offset, scheme.bits, not scheme.symmetric)


_Solver = Callable[[Tensor, Tensor], tuple[Rounded, Tensor]]
"""From some filters and their finest scales to the rounded filters and their squared errors."""


def round_weights(
    ideal: Tensor,
    covariances: Sequence[Tensor],
    scheme: Scheme,
    finest: Tensor,
    grids: int = _CANDIDATES,
    sensitivities: Tensor | None = None,
) -> tuple[Rounded, Tensor]:
    """The rounded weights, and each filter's squared error. No scale is smaller than its filter's ``finest``.

    ``covariances`` are positive definite doubles, for consecutive parts of the inputs. ``grids`` are tried
    for each filter: fewer in a large layer, and more in a small one, where some grid nearly fits by chance.
    ``sensitivities`` is G, for a layer of one group.
    """
    if len(covariances) == 1:
        if scheme.blocks == 1:
            grids = max(grids, min(_SMALL_WORK // ideal.numel(), _MOST))
        tries = max(1, min(grids, _WORK // (ideal.numel() * max(ideal.shape[1], 128))))
        solve = _solver(covariances[0], scheme, tries)
        return (
            solve(ideal, finest) if sensitivities is None else _in_turns(solve, ideal, finest, sensitivities)
        )
    # The parts share their grids, so those are chosen first.
    energy = torch.cat([part.diagonal(0, 1, 2) for part in covariances], 1)
    scale, offset = _grids(ideal, (energy / energy.mean(1, True)).float(), scheme, finest, 1)
    blocks = torch.arange(ideal.shape[1], device="cpu") // (ideal.shape[1] // scheme.blocks)
    width, codes, error = covariances[0].shape[1], [], torch.zeros_like(finest)
    for part, own, covariance in zip(ideal.split(width, 1), blocks.split(width), covariances, strict=True):
        order, ahead = _compensation(covariance)
        codes.append(_sweep(part, torch.zeros_like(part), ahead, order, own, scale, offset, scheme).codes)
        difference = codes[-1] * scale[:, own] + offset[:, own] - part
        error += ((covariance.float() @ difference) * difference).sum(1)
    return Rounded(torch.cat(codes, 1), scale, offset), error


def _compensation(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The order to round in, largest input first, and how much of each earlier error a weight takes on."""
    variances = covariance.diagonal(0, 1, 2)
    rising = (variances / variances.mean(1, True)).mean(0).argsort(stable=True)
    factor = torch.linalg.cholesky(covariance[:, rising][:, :, rising]).flip(1, 2)
    return rising.flip(0), (factor / factor.diagonal(0, 1, 2)[:, None]).triu(1).mT.float()


def _in_turns(solve: _Solver, ideal: Tensor, finest: Tensor, sensitivities: Tensor) -> tuple[Rounded, Tensor]:
    """Round some filters at a time, the costliest first. Those after them make up for their errors."""
    costs = sensitivities.diagonal() * (ideal.amax(1) - ideal.amin(1))[0] ** 2
    order = rest = costs.argsort(descending=True, stable=True)
    wanted, results = ideal.clone(), []
    for own in order.chunk(_TURNS):
        rounded, errors = solve(wanted[..., own], finest[:, own])
        results.append((*rounded, errors))
        rest = rest[len(own) :]
        push = torch.linalg.solve(sensitivities[rest][:, rest], sensitivities[rest][:, own])
        wanted[..., rest] += (wanted[..., own] - rounded.weights()) @ push.float().T
    *fields, errors = (torch.cat(x, -1)[..., order.argsort()] for x in zip(*results, strict=True))
    return Rounded(*fields), errors


def _solver(covariance: Tensor, scheme: Scheme, tries: int) -> _Solver:
    groups, depth, _ = covariance.shape
    blocks = torch.arange(depth, device="cpu") // (depth // scheme.blocks)
    unit = covariance.diagonal(0, 1, 2).mean(1)[:, None, None]
    hessian = (covariance / unit).float()
    order, ahead = _compensation(covariance)
    around = (hessian / hessian.diagonal(0, 1, 2)[..., None])[:, order][:, :, order]
    around.diagonal(0, 1, 2).zero_()

    def errors(rounded: Rounded, wanted: Tensor) -> Tensor:
        difference = rounded.weights() - wanted
        return ((hessian @ difference) * difference).sum(1)

    def solve(ideal: Tensor, finest: Tensor) -> tuple[Rounded, Tensor]:
        filters = ideal.shape[2]
        scale, offset = _grids(ideal, hessian.diagonal(0, 1, 2), scheme, finest, tries)
        repeated = ideal.repeat(1, 1, tries)
        found = _sweep(repeated, torch.zeros_like(repeated), ahead, order, blocks, scale, offset, scheme)
        error, choice = errors(found, repeated).view(groups, tries, filters).min(1)
        columns = (choice * filters + torch.arange(filters, device="cpu"))[:, None]
        best = Rounded(*(x.take_along_dim(columns, 2) for x in found))
        for turn in range(2 * _ROUNDS):
            if turn % 2:
                found = _refit(best, ideal, hessian, scheme, finest)
            else:
                found = _sweep(ideal, ideal - best.weights(), around, order, blocks, *best[1:], scheme)
            better = (new := errors(found, ideal)) < error
            best = Rounded(*(torch.where(better[:, None], *pair) for pair in zip(found, best, strict=True)))
            error = torch.where(better, new, error)
        return best, error * unit[:, 0].float()

    return solve


def _grids(
    ideal: Tensor, energy: Tensor, scheme: Scheme, finest: Tensor, tries: int
) -> tuple[Tensor, Tensor]:
    """The ``tries`` best scales and offsets for plain rounding, side by side along the filters."""
    low, high = scheme.limits
    blocks, energy = (x.unflatten(1, (scheme.blocks, -1)) for x in (ideal, energy[..., None]))
    least, most = blocks.amin(2), blocks.amax(2)
    # With more bits, clipping gains less, and a slightly wider grid costs less.
    ends = torch.from_numpy(candidate_ends(max(tries, _FEWEST), scheme.bits, outward=scheme.bits / 10))
    first, second = ends[..., None, None, None].unbind(1)
    if scheme.symmetric:
        scales = (most.maximum(-least) * (1 - first) / high).maximum(finest[:, None])
        offsets = torch.zeros_like(scales)
    else:
        scales = ((most - least) * (1 - first - second) / (high - low)).maximum(finest[:, None])
        offsets = least + first * (most - least) - low * scales
    if tries < _FEWEST or scheme.blocks > 1:
        errors = torch.empty_like(scales)
        for error, scale, offset in zip(errors, scales, offsets, strict=True):
            steps = (blocks - offset[:, :, None]) / scale[:, :, None]
            error[:] = (steps.round().clamp_(low, high).sub_(steps).square_() * energy).sum(2) * scale**2
        best = errors.argsort(dim=0, stable=True)[:tries]
        scales, offsets = scales.take_along_dim(best, 0), offsets.take_along_dim(best, 0)
    return scales.movedim(0, 2).flatten(2), offsets.movedim(0, 2).flatten(2)


def _sweep(
    ideal: Tensor,
    error: Tensor,
    pull: Tensor,
    order: Tensor,
    blocks: Tensor,
    scale: Tensor,
    offset: Tensor,
    scheme: Scheme,
) -> Rounded:
    """Round weight ``j`` of ``order`` to its ideal value plus ``pull[j] @ error``, for each ``j`` in turn."""
    depth, (low, high) = ideal.shape[1], scheme.limits
    ideal, error = ideal[:, order], error[:, order]
    block_of = blocks[order].tolist()
    codes, scales, offsets = torch.empty_like(ideal), scale.unbind(1), offset.unbind(1)
    for start in range(0, depth, _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = ideal[:, panel] + pull[:, panel] @ error
        moved, local = torch.zeros_like(wanted), pull[:, panel, panel]
        for i, j in enumerate(range(depth)[panel]):
            step, zero = scales[block_of[j]], offsets[block_of[j]]
            target = wanted[:, i] + (local[:, i : i + 1, :i] @ moved[:, :i])[:, 0]
            codes[:, j] = code = target.sub_(zero).div_(step).round_().clamp_(low, high)
            moved[:, i] = ideal[:, j] - torch.addcmul(zero, code, step) - error[:, j]
        error[:, panel] += moved
    return Rounded(codes[:, order.argsort()], scale, offset)


def _refit(rounded: Rounded, ideal: Tensor, hessian: Tensor, scheme: Scheme, finest: Tensor) -> Rounded:
    """The least-squares scale and offset for these integers, a block at a time."""
    codes, scale, offset = rounded.codes, rounded.scale.clone(), rounded.offset.clone()
    error, size = ideal - rounded.weights(), ideal.shape[1] // scheme.blocks
    for block in range(scheme.blocks):
        part = slice(block * size, (block + 1) * size)
        q, own, slope = codes[:, part], hessian[:, part, part], hessian[:, part] @ error
        pulled = own @ q
        qq, q1, ones = (pulled * q).sum(1), pulled.sum(1), own.sum((1, 2))[:, None]
        along, across = (slope * q).sum(1), slope.sum(1)
        if scheme.symmetric:
            stretch, shift = along / qq, torch.zeros_like(qq)
        else:
            stretch = (along * ones - across * q1) / (qq * ones - q1**2)
            shift = (across - stretch * q1) / ones
        valid = (scale[:, block] + stretch >= finest) & (stretch.abs() < scale[:, block] / 2)
        stretch, shift = (torch.where(valid, x, 0) for x in (stretch, shift))
        scale[:, block] += stretch
        offset[:, block] += shift
        error[:, part] -= q * stretch[:, None] + shift[:, None]
    return Rounded(codes, scale, offset)
