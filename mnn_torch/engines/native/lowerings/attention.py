"""Attention, a block of queries at a time, so that its scores never leave a core's cache."""

import math

import torch
from torch import Tensor

from ..plan.builder import Plan, constant
from ..plan.expressions import load, result
from ..plan.views import View
from .products import product
from .reductions import softmax
from .registry import lowers, require, require_float32

_FEWEST_QUERIES = 24  # In a block, to make up for reading all keys and values.


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    plan: Plan,
    y: Tensor,
    query: View,
    key: View,
    value: View,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: View | None = None,
    scale: float | None = None,
) -> View:
    require_float32(query, key, value, attn_mask)
    require(not dropout_p and not (is_causal and attn_mask))
    (batch, heads, length, depth), (groups, keys) = query.shape, key.shape[1:3]
    if is_causal:
        attn_mask = constant(torch.full((length, keys), -math.inf, device="cpu").triu(1), torch.float32)
    blocks = _blocks(plan, batch * heads, length, keys)
    counts, step = (batch, groups, heads // groups, blocks), length // blocks

    def by_block(x: View) -> View:
        return x.split(1, groups).windows(3, blocks, step, _block_size(length, blocks)).move(-1, -2)

    def whole(x: View) -> View:
        return x.axes([0, 1, None, None, 2, 3]).expand([*counts, *x.shape[2:]])

    def block(plan: Plan, queries: View, keys: View, values: View, mask: View | None = None) -> list[View]:
        scaled = result() * (1 / math.sqrt(depth) if scale is None else scale)
        scores = product(plan, queries, keys, scaled + load(mask) if mask else scaled)
        powers, factors = softmax(plan, scores, -1, safe=True)
        return [
            product(plan, powers, values, result() * load(factors.expand([queries.shape[0], y.shape[3]])))
        ]

    key, value = plan.with_neighbours(key.move(2, 3), 3), plan.with_neighbours(value, 3)
    masks = [by_block(attn_mask.expand([batch, heads, length, keys]))] if attn_mask else []
    out = View.new(y.shape, order=(0, 2, 1, 3))
    plan.repeat(
        4, block, [by_block(query), whole(key), whole(value), *masks], [by_block(out)], independent=True
    )
    return out


def _block_size(length: int, blocks: int) -> int:
    """Blocks overlap by what is left over, so that all have one size."""
    return length // blocks + length % blocks


def _blocks(plan: Plan, matrices: int, length: int, keys: int) -> int:
    """The number that leaves a thread the least work, of those whose scores fit in its cache."""
    fewest = math.ceil(length / max(plan.target.level2 // (16 * keys), _FEWEST_QUERIES))
    options = range(max(fewest // 2, 1), min(fewest * plan.threads, length) + 1)
    return min(options, key=lambda n: math.ceil(matrices * n / plan.threads) * (_block_size(length, n) + 1))
