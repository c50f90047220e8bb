"""PReLU."""

from torch import Tensor, nn

from ...format.schema import OpType, PRelu
from .. import probe
from ..builder import Builder
from ..registry import lowers
from ..values import Stored, Value


@lowers(OpType.PReLU)
def prelu(b: Builder, p: PRelu, x: Value) -> Value:
    slope = p.slope if len(p.slope) else b.random_weights([max(p.slope_count, 1)], 0.1, 0.3)
    count = len(slope)
    if p.slope_count not in (0, count):
        raise ValueError(f"it declares {p.slope_count} slopes, but holds {count}")

    def shape(x: Tensor) -> Tensor:
        if not x.is_floating_point() or (count > 1 and x.shape[1:2] != (count,)):
            raise ValueError(f"its {count} slopes do not fit {x.dtype} {list(x.shape)}")
        return probe.meta_like(x)

    first = b.to_layout(x, "NCHW") if count > 1 else x
    y = b.layer(
        nn.PReLU(count, device="meta"), first, weights={"weight": Stored("slope", slope)}, probe=shape
    )
    return b.to_layout(y, x.layout)
