"""Which calls on constants are cheap enough to run at import. The others run with the model."""

from ..format.schema import OpType
from ..graph.traits import Trait, has
from . import limits

_ONE_PASS = {
    *(OpType.Reduction, OpType.ArgMax, OpType.ArgMin, OpType.CumSum, OpType.Softmax, OpType.LayerNorm),
    *(OpType.Fill, OpType.Range, OpType.LinSpace, OpType.OneHot, OpType.EyeLike, OpType.MatrixBandPart),
    *(OpType.ScatterNd, OpType.ScatterElements),
}
_SAMPLING = (OpType.ROIAlign, OpType.ROIPooling)


def cost(kind: OpType, read: int, written: int) -> float:
    """A bound on the work of an op that reads and writes so many elements, in passes over one element."""
    if kind in _ONE_PASS or has(kind, Trait.ELEMENTWISE | Trait.MOVES | Trait.SHAPE_ONLY | Trait.STORED):
        return read + written
    if has(kind, Trait.BATCH_FIRST) or kind in _SAMPLING:
        return float("inf")  # Settings, such as a window's size, can make any work from small tensors.
    return max(read, 1) * max(read, written)


def is_worthwhile(work: float, written: int, spent: float, learned: bool) -> bool:
    """Whether to fold a call, after ``spent`` work on others. Short results may be needed as sizes."""
    if written <= limits.SHORT_ELEMENTS and work <= limits.SHORT_ELEMENTS**2:
        return True
    kept = written <= (limits.SHORT_ELEMENTS if learned else limits.FOLD_ELEMENTS)
    return kept and spent + work <= limits.FOLD_BUDGET
