"""Ops that trade spatial resolution for channels or for batch entries."""

from ... import ops
from ...format.blobs import blob_array
from ...format.schema import DepthSpaceParam, OpType, SpaceBatch
from ..builder import Builder
from ..registry import lowers
from ..values import Sym, Value


@lowers(OpType.DepthToSpace, OpType.SpaceToDepth)
def depth_space(b: Builder, p: DepthSpaceParam, x: Value) -> Value:
    module = ops.DepthToSpace if b.op.type == OpType.DepthToSpace else ops.SpaceToDepth
    return b.layer(module(p.block_size, mode="CRD" if p.mode.name == "CRD" else "DCR", layout=x.layout), x)


@lowers(OpType.SpaceToBatchND, OpType.BatchToSpaceND)
def space_batch(b: Builder, p: SpaceBatch | None, x: Value, *settings: Value) -> Value:
    blocks: list
    if len(settings) == 2:
        blocks, margins = b.ints(settings[0]), b.ints(settings[1])
    elif settings:
        raise ValueError(f"it takes 1 or 3 inputs, got {1 + len(settings)}")
    elif p is None or p.block_shape is None or p.padding is None:
        raise ValueError("it has neither inputs nor fields for its block shape and padding")
    else:
        blocks, margins = blob_array(p.block_shape).ravel().tolist(), blob_array(p.padding).ravel().tolist()
    forward = b.op.type == OpType.SpaceToBatchND
    if any(isinstance(item, Sym) for item in (*blocks, *margins)):
        function = ops.space_to_batch_nd if forward else ops.batch_to_space_nd
        return b.call(function, x, blocks, margins, layout=x.layout, rank=x.rank)
    module = ops.SpaceToBatchND if forward else ops.BatchToSpaceND
    return b.layer(module(blocks, margins, layout=x.layout), x, rank=x.rank)  # type: ignore[arg-type]
