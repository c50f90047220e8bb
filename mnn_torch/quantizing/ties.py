"""Giving neighbouring tensors one scale, so that the second is not rounded again.

Sums and maxima of multiples of a step are multiples of it, and so is the positive side of a rectifier.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from torch import fx

from ..format.schema import BinaryOp, BinaryOpOperation, Eltwise, EltwiseType, Op, OpType, Pool, PoolType
from .placement import Group, Placement
from .ranges import Choice, Costs
from .survey import Values

_TRIED = 16
_WIDER = 1.25
"""A rounding that is spared makes a coarser step worth trying."""


class _Tie(NamedTuple):
    groups: tuple[Group, ...]
    """Of an op's result, and then of its operands."""
    harm: float
    """What the result's rounding no longer causes, for noise of variance 1."""


class _Cluster(NamedTuple):
    groups: tuple[Group, ...]
    ties: tuple[_Tie, ...]
    scale: float
    cost: float


def tie_scales(
    placement: Placement, values: Mapping[fx.Node, Values], chosen: Mapping[Group, Choice]
) -> dict[Group, Choice]:
    """The choices, with one scale wherever that costs less than each group's own best."""
    costs: dict[Group, Costs] = {group: x.costs for group, x in chosen.items() if x.costs}
    clusters = {}
    for group, own in costs.items():
        clusters[group] = _Cluster((group,), (), scale := chosen[group].grid.scale, own.at(scale)[0])
    ties = [tie for tie in _ties(placement, values) if all(group in costs for group in tie.groups)]
    for tie in sorted(ties, key=lambda tie: -tie.harm * chosen[tie.groups[0]].grid.scale ** 2):
        parts = list(dict.fromkeys(clusters[group] for group in tie.groups))
        groups, made = sum((x.groups for x in parts), ()), sum((x.ties for x in parts), (tie,))
        scales, spared = [x.scale for x in parts], sum(x.harm for x in made)
        cost, scale = min(
            (sum(costs[group].at(scale)[0] for group in groups) - spared * scale**2 / 12, scale)
            for scale in np.geomspace(min(scales), _WIDER * max(scales), _TRIED).tolist()
        )
        if cost < sum(x.cost for x in parts):
            clusters |= dict.fromkeys(groups, _Cluster(groups, made, scale, cost))
    result = dict(chosen)
    for group, cluster in clusters.items():
        if cluster.ties:
            harm = costs[group].harm - sum(tie.harm for tie in cluster.ties if tie.groups[0] is group)
            result[group] = Choice(costs[group].at(cluster.scale)[1], max(harm, 0) * cluster.scale**2 / 12)
    return result


def _ties(placement: Placement, values: Mapping[fx.Node, Values]) -> Iterator[_Tie]:
    groups = {tensor: group for group in placement.groups for tensor in group.tensors}
    for op in placement.ops:
        output = op.output_indexes[0]
        if len(copied := placement.copied(op)) == 1 and copied[0] in groups and output not in groups:
            groups[output] = groups[copied[0]]
        if not groups.keys() >= {output, *op.input_indexes} or output not in groups[output].sources:
            continue
        seen, operands = values.get(placement.network.nodes[output]), [groups[x] for x in op.input_indexes]
        if seen and groups[output] not in operands and (share := _exact_share(op, seen)):
            yield _Tie((groups[output], *operands), share * float(seen.harm.sum()))


def _exact_share(op: Op, seen: Values) -> float:
    """How much of the result, by its effect on the outputs, lies on a grid that its operands lie on."""
    p = op.main
    if op.type in (OpType.ReLU, OpType.PReLU):
        return float((seen.harms * (seen.unrectified > 0)).sum() / seen.harms.sum().clamp(min=1e-30))
    if isinstance(p, BinaryOp):
        return p.op_type in (BinaryOpOperation.ADD, BinaryOpOperation.SUB)
    if isinstance(p, Eltwise):
        return p.type != EltwiseType.PROD and not len(p.coeff)
    return isinstance(p, Pool) and p.type == PoolType.MAXPOOL
