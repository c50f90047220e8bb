"""ConvertTensor."""

from mnn_torch.format.schema import DataFormat, OpType, TensorConvertInfo
from tests.cases.movement.shapes import LAYOUTS, X, row

CASES = [
    *(
        row(
            OpType.ConvertTensor,
            TensorConvertInfo(dest=DataFormat[dest]),
            [x],
            source,
            label=f"rank{x.ndim}-to-{dest}",
            parity_only=x.ndim == 2 or "NCHW" in (source, dest),
        )
        for source in LAYOUTS
        for dest in LAYOUTS
        for x in (X, X[0, 0])
    ),
    row(
        OpType.ConvertTensor, TensorConvertInfo(dest=DataFormat.NHWC), [X[0]], label="rank3", parity_only=True
    ),
]
