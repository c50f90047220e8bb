"""Padding and cropping."""

from ...format.schema import Crop, OpType, PadParam
from ...ops import padding as ops
from ..builder import Builder
from ..registry import lowers
from ..values import Scalar, Value
from ..windows import probe_pad


@lowers(OpType.Padding)
def padding(b: Builder, p: PadParam | None, x: Value, amounts: Value, value: Value | None = None) -> Value:
    pads = b.ints(amounts)
    if len(pads) < 2 * x.rank:
        raise ValueError(f"a tensor of rank {x.rank} needs {2 * x.rank} pad amounts, got {len(pads)}")
    mode = p.mode.name.lower() if p else "constant"
    fill: Value | Scalar = 0
    if mode == "constant" and value is not None and value.meta.numel():
        fill = b.numbers(value)[0] if value.const is not None else value
    apply = b.move if isinstance(fill, Value) or fill == 0 else b.call
    return apply(ops.pad, x, pads[: 2 * x.rank], mode, fill, probe=probe_pad)


@lowers(OpType.Crop)
def crop(b: Builder, p: Crop, x: Value, like: Value) -> Value:
    if like.rank != x.rank or not -x.rank <= p.axis < x.rank:
        raise ValueError(f"cannot crop rank {x.rank} to rank {like.rank} from axis {p.axis}")
    sizes = b.sizes(like)[p.axis :]
    starts = list(p.offset[: len(sizes)] if len(p.offset) > 1 else (p.offset or (0,)) * len(sizes))
    if len(starts) < len(sizes) or min(starts) < 0:
        raise ValueError(f"it needs one offset or {len(sizes)}, none negative, got {list(p.offset)}")
    return b.move(ops.crop, x, starts, sizes)
