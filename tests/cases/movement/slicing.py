import numpy as np

from mnn_torch.format.schema import Axis, NetSource, OpType, Slice, StridedSliceParam
from tests.cases.case import UNTRACEABLE, Case, const, floats

X, LARGER = floats(2, 6, 4, 5), floats(3, 6, 7, 8)


def split(source, points, outputs, *operands, **options):
    table = Slice(axis=1, slice_points=points, source_type=NetSource[source])
    options = {"label": f"{source}-{len(points)}-points", "parity_only": True} | options
    return Case(OpType.Slice, table, [X, *operands], outputs=outputs, tolerance=0, **options)


def strided(label, *vectors, parity_only=True, reference=None, resized=None, **fields):
    operands = [X, *(const(x) if isinstance(x, list) else x for x in vectors)]
    given = any(isinstance(x, np.ndarray) and x.dtype.kind == "i" for x in vectors)
    return Case(
        OpType.StridedSlice,
        StridedSliceParam(**fields),
        operands,
        label=label,
        tolerance=0,
        parity_only=parity_only,
        reference=reference and (lambda x, *_: reference(x)),
        resized=resized,
        data_dependent=given,
        gaps=UNTRACEABLE if given else {},
    )


CASES = [
    split("CAFFE", (1, 4), 3, layout="NC4HW4", parity_only=False, resized=[LARGER]),
    split("CAFFE", (), 2, reference=lambda x: np.split(x, 2, 1)),
    split("TENSORFLOW", (3,), 3, parity_only=False),
    split("TENSORFLOW", (1, -1, 2), 3),
    split("TORCH", (2,), 3),
    split("ONNX", (), 2),
    split("ONNX", (), 2, const([4, 2]), label="const-lengths"),
    split("ONNX", (), 2, np.array([1, 5]), label="given-lengths"),
    Case(OpType.Unpack, Axis(axis=-2), [X], outputs=4, tolerance=0),
    Case(
        OpType.SliceTf, None, [X, const([0, 1, -3, 2]), const([-1, 3, 2, -1])], tolerance=0, resized=[LARGER]
    ),
    Case(
        OpType.SliceTf,
        None,
        [X, np.array([1, 1, 0, 2]), np.array([1, 3, -1, 2])],
        label="given",
        parity_only=True,
    ),
    strided("plain", [0, 1, -3], [2, 100, -1], [1, 2, 1]),
    strided("ends", [1, 1, 1], [1, 3, 2], [1, 1, 1], begin_mask=0b011, end_mask=0b101, parity_only=False),
    strided("shrink", [0, -1, 1], [2, 0, 3], [1, 1, 1], shrink_axis_mask=0b010),
    strided("new-axis", [0, 0, 1], [2, 0, 3], [1, 1, 1], new_axis_mask=0b010),
    strided("ellipsis", [1, 0, 1], [2, 0, 4], [1, 1, 2], ellipsis_mask=0b010),
    strided("write", [0, 1], [2, 5], [1, 2], floats(2, 2, 4, 5), parity_only=False),
    strided("write-broadcast", [0, 1], [2, 5], [1, 2], floats(5)),
    strided("onnx", [1, 1], [2**30, -1], [-1, 2], [2, 1], from_type=1, parity_only=False, resized=[LARGER]),
    strided("onnx-no-axes", [1, -4], [2, 5], from_type=1),
    strided("onnx-given", np.array([1]), np.array([3]), np.array([-2]), from_type=1, parity_only=False),
    # MNN crashes, writes out of bounds or reads the wrong elements in these.
    strided(
        "reversed-last",
        [0] * 4,
        [0] * 4,
        [1, 1, 1, -1],
        begin_mask=15,
        end_mask=15,
        reference=lambda x: x[..., ::-1],
    ),
    strided(
        "reversed",
        [0, 0],
        [0, 0],
        [1, -1],
        begin_mask=3,
        end_mask=3,
        reference=lambda x: x[:, ::-1],
        parity_only=False,
        resized=[LARGER],
    ),
    strided("back", [0, 5, 3], [2, -5, 0], [1, -2, -1], reference=lambda x: x[:, 5:-5:-2, 3:0:-1]),
    strided("before-start", [-10], [3], [2], from_type=1, reference=lambda x: x[:, :, -10:3]),
    strided(
        "ellipsis-new-axis",
        [0, 0, 3],
        [0, 0, 0],
        [1, 1, -1],
        ellipsis_mask=0b001,
        new_axis_mask=0b010,
        reference=lambda x: x[..., None, 3:0:-1],
    ),
]
