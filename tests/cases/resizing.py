import numpy as np
import torch
import torch.nn.functional as F

from mnn_torch.format.schema import (
    Axis,
    BinaryOp,
    BinaryOpOperation,
    Blob,
    CastParam,
    DataFormat,
    DataType,
    Interp,
    OpType,
    Resize,
    TensorDescribe,
    Usage,
)
from mnn_torch.format.schema import CoordinateTransformationMode as Ctm
from tests.cases.case import Case, const, floats, given, ints

X, LARGER, VOLUME = floats(2, 3, 5, 7), floats(3, 3, 10, 9), floats(2, 3, 3, 4, 5)
NEAREST, LINEAR, CUBIC, ROUND = 1, 2, 3, 4
SIZE = {"output_height": 8, "output_width": 4}


def interp(label, kind, *operands, layout="NCHW", op=OpType.Interp, fields=(), ctm=Ctm.NotSet, **options):
    table = Interp(resize_type=kind, ctm=ctm, **dict(fields))
    options = {"parity_only": True, "tolerance": 0 if kind in (NEAREST, ROUND) else 2e-6} | options
    return Case(op, table, list(operands or [X]), layout, label=label, **options)


def by_torch(layout="NCHW", **arguments):
    def reference(x, *_):
        x = torch.tensor(x).movedim(-1 if layout == "NHWC" else 1, 1)
        return F.interpolate(x, **arguments).movedim(1, -1 if layout == "NHWC" else 1).numpy()

    return reference


def like_second_input(graph, x, other):
    """ONNX's usual form: the first input's batch and channels, then the second's height and width."""
    head = graph.op(OpType.SliceTf, None, graph.op(OpType.Shape, None, x), graph.const([0]), graph.const([2]))
    tail = graph.op(
        OpType.SliceTf, None, graph.op(OpType.Shape, None, other), graph.const([2]), graph.const([2])
    )
    shape = graph.op(OpType.Concat, Axis(axis=0), head, tail)
    return graph.op(OpType.Interp, Interp(resize_type=LINEAR, ctm=Ctm.HalfPixels), x, shape)


def scales_from_sizes(graph, x, other):
    """ONNX's form before it had sizes: one shape over the other."""
    cast = CastParam(dst_t=DataType.DT_FLOAT)
    shapes = [graph.op(OpType.Cast, cast, graph.op(OpType.Shape, None, item)) for item in (other, x)]
    scales = graph.op(OpType.BinaryOp, BinaryOp(op_type=BinaryOpOperation.REALDIV), *shapes)
    return graph.op(OpType.Interp, Interp(resize_type=LINEAR, ctm=Ctm.Asymmetric), x, scales)


def described(*shapes):
    blobs = [Blob(dims=shape, data_format=DataFormat.NC4HW4) for shape in shapes]
    return [TensorDescribe(blob=blob, index=index) for index, blob in enumerate(blobs)]


OWN = {"parity_only": False, "resized": [LARGER]}
SCALES = const([1, 1, 1.7, 0.7])
CASES = [
    Case(OpType.Resize, Resize(x_scale=1.5, y_scale=0.7), [X], "NC4HW4", tolerance=2e-6, resized=[LARGER]),
    Case(OpType.Resize, Resize(x_scale=2, y_scale=3), [X], tolerance=2e-6, parity_only=True),
    *(
        interp(f"{kind}-{ctm.name}", kind, fields=SIZE, ctm=ctm)
        for kind in (NEAREST, LINEAR, CUBIC, ROUND)
        for ctm in Ctm
        if ctm != Ctm.TensorflowCropAndResize
    ),
    *(
        interp(f"{kind}-{'-'.join(flags)}{name}", kind, X, *extra, fields=SIZE | dict.fromkeys(flags, True))
        for kind in (NEAREST, LINEAR)
        for flags in (["align_corners"], ["half_pixel_centers"], ["align_corners", "half_pixel_centers"])
        for name, extra in (("", []), ("-scales", [SCALES]))
    ),
    interp("corners", LINEAR, fields=SIZE, ctm=Ctm.AlignCorners, layout="NC4HW4", **OWN),
    interp("double", NEAREST, fields={"height_scale": 2, "width_scale": 2}, **OWN),
    interp("scale-fields", ROUND, fields={"height_scale": 1.7, "width_scale": 0.7, "output_width": 9}, **OWN),
    interp("scales", CUBIC, X, SCALES, ctm=Ctm.PytorchHalfPixels, **OWN),
    interp("scales-corners", LINEAR, X, SCALES, ctm=Ctm.AlignCorners),
    interp("scale-that-keeps-the-size", LINEAR, X, const([1, 1, 1.1, 1.1])),
    interp("same-size", LINEAR, X, const([2, 3, 5, 7]), ctm=Ctm.TensorflowHalfPixels),
    interp("one-row", LINEAR, X, const([2, 3, 1, 4]), ctm=Ctm.PytorchHalfPixels),
    interp("shape", LINEAR, X, const([2, 9, 4, 7]), layout="NHWC"),
    interp("pair", LINEAR, X, const([9, 4]), layout="NHWC", parity_only=False, resized=[floats(3, 4, 6, 7)]),
    interp("float-pair", LINEAR, X, const([9.0, 4.0]), ctm=Ctm.AlignCorners),
    interp("given-pair", LINEAR, X, given([9, 4]), data_dependent=True),
    interp("given-shape", ROUND, X, given([2, 3, 9, 4]), data_dependent=True, parity_only=False),
    interp("given-scales", LINEAR, X, given([1, 1, 1.7, 0.7]), ctm=Ctm.HalfPixels, data_dependent=True),
    interp("channels", NEAREST, X, const([2, 7, 4, 9])),
    interp("channels-by-scale", LINEAR, floats(2, 5, 7), const([1, 1.5, 2.0]), ctm=Ctm.HalfPixels),
    interp("both-axes", LINEAR, floats(5, 7), const([8, 4]), ctm=Ctm.HalfPixels),
    interp("rank-3", CUBIC, floats(2, 3, 5), const([2, 3, 9]), ctm=Ctm.HalfPixels),
    interp("rank-5", NEAREST, VOLUME, const([1, 1, 2, 1.5, 0.7])),
    interp("rank-5-fields", ROUND, VOLUME, fields=SIZE | {"output_depth": 5}),
    interp("int32", NEAREST, ints(2, 3, 5, 7), fields=SIZE),
    interp("uint8", NEAREST, ints(2, 3, 5, 7, low=0, high=256, dtype=np.uint8), fields=SIZE),
    interp(
        "steps",
        NEAREST,
        VOLUME,
        op=OpType.Interp3D,
        layout="NC4HW4",
        fields=SIZE
        | {
            "output_depth": 5,
            "depth_scale": 0.6,
            "height_scale": 0.4,
            "width_scale": 1.1,
            "height_offset": 0.7,
        },
        parity_only=False,
    ),
    Case(
        OpType.Interp,
        like_second_input,
        [X, floats(2, 2, 8, 4)],
        label="computed-shape",
        tolerance=2e-6,
        resized=[LARGER, floats(3, 2, 6, 11)],
    ),
    Case(
        OpType.Interp,
        scales_from_sizes,
        [X, floats(2, 3, 10, 21)],
        label="computed-scales",
        tolerance=2e-6,
        resized=[floats(2, 3, 6, 4), floats(2, 3, 9, 10)],
    ),
    interp(
        "static-model",
        LINEAR,
        layout="NC4HW4",
        fields={"height_scale": 0.6, "width_scale": 1.75, "height_offset": -0.2, "width_offset": 0.375},
        net_fields={
            "usage": Usage.INFERENCE_STATIC,
            "extra_tensor_describe": described(X.shape, (2, 3, 8, 4)),
        },
    ),
    # MNN aborts or is wrong for the rest.
    interp(
        "trilinear",
        LINEAR,
        VOLUME,
        const([2, 3, 5, 6, 3]),
        ctm=Ctm.PytorchHalfPixels,
        reference=by_torch(size=(5, 6, 3), mode="trilinear"),
    ),
    interp(
        "rank-3-fields",
        NEAREST,
        floats(2, 3, 5),
        fields={"height_scale": 3, "width_scale": 1},
        reference=by_torch(scale_factor=3),
    ),
    interp(
        "scales",
        NEAREST,
        X,
        const([1, 3, 2, 1.0]),
        layout="NHWC",
        reference=by_torch("NHWC", scale_factor=(3, 2)),
    ),
    interp(
        "scale-fields",
        NEAREST,
        VOLUME,
        op=OpType.Interp3D,
        fields=dict.fromkeys(("depth_scale", "height_scale", "width_scale"), 2),
        reference=by_torch(scale_factor=2),
    ),
]
