"""Putting a parameter in the place of the ops that rebuild a weight."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..builder import Builder
from ..registry import lowering_for
from ..values import Stored, Value
from .rebuilt import Chain, is_weight


def rebuilt_weight(
    b: Builder,
    chain: Chain,
    plain: Value,
    names: Sequence[str],
    lowered: Mapping[int, tuple[list[Value], list[Value]]],
) -> Value | None:
    """The result ``plain`` of the chain's last op, from a parameter. The ops' nodes lose their readers."""
    uses = b.uses
    if not is_weight(uses, chain, weight := chain.weight(uses)):
        return None
    # The ops' own result has the last word on what they compute.
    if chain.gather is None and not _agrees(plain, weight):
        return None
    current = b.op, b.op_index, b.name
    b.op_index, b.name = chain.origin, names[chain.origin]
    x = b.parameter(Stored("", weight))
    if chain.gather is not None:
        b.op, b.op_index, b.name = uses.ops[chain.gather], chain.gather, names[chain.gather]
        lowering = lowering_for(b.op)
        assert lowering is not None
        x = lowering(b, b.op, [x, *lowered[chain.gather][0][1:]])
    b.op, b.op_index, b.name = current
    return x.tagged(plain.layout)


def _agrees(plain: Value, weight: np.ndarray) -> bool:
    if plain.meta.shape != weight.shape:
        return False
    return plain.const is None or np.allclose(plain.const.numpy(), weight, 1e-5, 1e-6 * np.abs(weight).max())
