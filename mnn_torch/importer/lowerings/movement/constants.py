"""Stored tensors, and which of them are learned."""

import numpy as np

from ....format.schema import Blob, OpType
from ....format.weights import blob_array
from ...builder import Builder
from ...registry import lowers
from ...specs import layout_of
from ...values import Value


@lowers(OpType.Const, OpType.TrainableParam)
def const(b: Builder, p: Blob) -> Value:
    data = blob_array(p)
    x = b.stored_constant(data, layout_of(p.data_format))
    declared = b.op.type == OpType.TrainableParam or b.context.is_snapshot
    return b.as_weight(x) if declared or _looks_learned(data) else x


def _looks_learned(data: np.ndarray) -> bool:
    """Tell weights from scalars, grids, anchors and masks, which hold only round numbers or infinities."""
    if data.dtype != np.float32 or data.size < 2 or not np.isfinite(data).all():
        return False
    if data.min() == data.max():
        return data.ndim == 1 and data.flat[0] in (0, 1)  # A bias or a gain that has not been trained yet.
    return any(np.fmod(part, 0.5).any() for part in np.array_split(data.reshape(-1), 1 + data.size // 65536))
