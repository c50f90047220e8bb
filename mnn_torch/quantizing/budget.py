"""Which layers stay wider, to meet a size or an error."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from .network import Site

FLOAT = 32
"""The width of a layer that is not quantised."""


class Upgrade(NamedTuple):
    """One layer's step to its next width."""

    site: Site
    bits: int
    gain: float
    """In squared error."""
    cost: int
    """In bytes."""


def upgrades(
    bits: Mapping[Site, int], harms: Mapping[Site, float], pinned: Collection[Site]
) -> list[Upgrade]:
    """All steps from these widths, with the most gain for a byte first. Each bit halves a layer's error."""
    steps = []
    for site, start in bits.items():
        widths = [] if site in pinned or start == FLOAT else [*range(start, 9), FLOAT]
        for old, new in itertools.pairwise(widths):
            before, after = (((2**start - 1) / (2**width - 1)) ** 2 for width in (old, new))
            cost = max(_bytes(site, new) - _bytes(site, old), 1)
            steps.append(Upgrade(site, new, harms[site] * (before - after), cost))
    return sorted(steps, key=lambda step: -step.gain / step.cost)


def within_size(bits: Mapping[Site, int], steps: Sequence[Upgrade], spare: int) -> dict[Site, int]:
    """The widths after the best steps that ``spare`` bytes pay for."""
    result, closed = dict(bits), set[Site]()
    for step in steps:
        if step.site in closed or step.bits <= result[step.site] or not step.gain:
            continue
        if (cost := _bytes(step.site, step.bits) - _bytes(step.site, result[step.site])) > spare:
            closed.add(step.site)
        else:
            result[step.site], spare = step.bits, spare - cost
    return result


def within_error(bits: Mapping[Site, int], steps: Sequence[Upgrade], share: float) -> dict[Site, int]:
    """The widths after the best steps that leave ``share`` of the removable squared error."""
    result, wanted = dict(bits), sum(step.gain for step in steps) * (1 - share)
    for step in steps:
        if wanted < 0 < share:
            break
        result[step.site], wanted = max(step.bits, result[step.site]), wanted - step.gain
    return result


def _bytes(site: Site, bits: int) -> int:
    """The packed weights, their table of values, and the padding after each."""
    count = site.module.weight.numel()
    return 4 * count if bits == FLOAT else -(-count * bits // 8) + 2**bits + bits
