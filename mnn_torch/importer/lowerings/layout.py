"""ConvertTensor."""

import warnings

from ...format.errors import printable
from ...format.schema import OpType, TensorConvertInfo
from ..builder import Builder
from ..registry import lowers
from ..specs import layout_of
from ..values import Value


@lowers(OpType.ConvertTensor)
def convert_tensor(b: Builder, p: TensorConvertInfo, x: Value) -> Value:
    dest = layout_of(p.dest)
    moves = (x.layout == "NHWC") != (dest == "NHWC")
    if moves and (x.rank > 4 or (x.rank == 3 and x.layout == "NHWC")):
        shape = x.meta.shape
        if shape[-1 if x.layout == "NHWC" else 1] not in (1, shape[1:].numel()):
            warnings.warn(
                f"layer '{printable(b.op.name)}' converts a rank-{x.rank} tensor from {x.layout} to {dest}. "
                "MNN scrambles that; the import moves the channel axis, so their results differ.",
                stacklevel=1,
            )
    return b.to_layout(x, dest)
