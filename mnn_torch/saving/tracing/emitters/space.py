"""Ops that trade spatial resolution for channels or for batch entries."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .... import ops
from ....format.blobs import make_blob
from ....format.schema import DepthSpaceParam, DepthToSpaceMode, OpType, SpaceBatch
from ....ops.layout import Layout
from ..builder import Builder
from ..opaque import keeps
from ..registry import aten, emits
from ..values import Value
from .padding import pad

Pairs = Sequence[tuple[int, int]]


@keeps(ops.depth_to_space, lambda x, block, mode: ops.depth_to_space(x, block, mode=mode))
def depth_to_space(g: Builder, x: Value, block: int, mode: str) -> Value:
    return _shuffled(g, OpType.DepthToSpace, x, block, mode, g.out[0])


@keeps(ops.space_to_depth, lambda x, block, mode: ops.space_to_depth(x, block, mode=mode))
def space_to_depth(g: Builder, x: Value, block: int, mode: str) -> Value:
    return _shuffled(g, OpType.SpaceToDepth, x, block, mode, g.out[0])


@emits(aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
def pixel_shuffle(g: Builder, x: Value, block: int) -> Value:
    kind = OpType.SpaceToDepth if "unshuffle" in g.job.place.op else OpType.DepthToSpace
    return _shuffled(g, kind, x, block, "CRD", g.out)


def _shuffled(g: Builder, kind: OpType, x: Value, block: int, mode: str, out: Value) -> Value:
    x = g.merge_axes(x, 0, x.rank - 3)
    return g.moved(kind, DepthSpaceParam(block, DepthToSpaceMode[mode]), [x], (x.shape[0], *out.shape[-3:]))


def _is_image(x: Tensor, blocks: Sequence[Any], margins: Pairs, layout: Layout) -> bool:
    fixed = all(type(n) is int for n in (*blocks, *(n for pair in margins for n in pair)))
    return x.ndim == 4 and len(blocks) == 2 and x.is_floating_point() and fixed


@keeps(ops.space_to_batch_nd, lambda *args: ops.space_to_batch_nd(*args[:3], layout=args[3]), _is_image)
def space_to_batch(g: Builder, x: Value, blocks: Sequence[int], pads: Pairs, layout: Layout) -> Value:
    x, shape = g.channels_first(x, layout), g.channels_first(g.out[0], layout).shape
    if not _leads_right(blocks, pads):
        x, pads = pad(g, x, [(0, 0), (0, 0), *pads]), [(0, 0)] * 2
    return g.in_layout(g.image_op(OpType.SpaceToBatchND, _table(blocks, pads), x, shape), layout)


@keeps(ops.batch_to_space_nd, lambda *args: ops.batch_to_space_nd(*args[:3], layout=args[3]), _is_image)
def batch_to_space(g: Builder, x: Value, blocks: Sequence[int], crops: Pairs, layout: Layout) -> Value:
    x, shape = g.channels_first(x, layout), g.channels_first(g.out[0], layout).shape
    if _leads_right(blocks, crops):
        return g.in_layout(g.image_op(OpType.BatchToSpaceND, _table(blocks, crops), x, shape), layout)
    whole = (*shape[:2], x.shape[2] * blocks[0], x.shape[3] * blocks[1])
    y = g.image_op(OpType.BatchToSpaceND, _table(blocks, [(0, 0)] * 2), x, whole)
    return g.in_layout(pad(g, y, [(0, 0), (0, 0), *((-a, -b) for a, b in crops)]), layout)


def _leads_right(blocks: Sequence[int], margins: Pairs) -> bool:
    """MNN is only right if both leading margins are the same whole number of blocks."""
    (top, _), (left, _) = margins
    return top % blocks[0] == 0 and left == top // blocks[0] * blocks[1]


def _table(blocks: Sequence[int], margins: Pairs) -> SpaceBatch:
    return SpaceBatch(make_blob(np.array(blocks)), make_blob(np.array(margins)))
