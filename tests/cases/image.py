"""ImageProcess. MNN's op is the oracle for one NHWC image and no matrix; its class is for the rest."""

import numpy as np

from mnn_torch.format.schema import DataType, FilterType, ImageFormatType, ImageProcessParam, OpType, WrapType
from tests.cases.case import Case, ints
from tests.ops.image import runtime
from tests.support import oracle

MEAN, NORMAL = (103.9, 116.8, 123.7, 5.0), (0.017, 0.02, 0.5, 2.0)
IDENTITY = (1, 0, 0, 0, 1, 0, 0, 0, 1)
SCALE, TURN = (1.3, 0, -1.5, 0, 0.7, 0.25, 0, 0, 1), (1.1, 0.3, -2, -0.2, 0.9, 1, 0.01, -0.02, 1)


def pixels(*shape):
    return ints(*shape, low=0, high=251, dtype=np.uint8)


def table(source, dest, channels, matrix=IDENTITY, **fields):
    formats = {"source_format": ImageFormatType[source], "dest_format": ImageFormatType[dest]}
    numbers = {"mean": MEAN, "normal": NORMAL, "transform": matrix, "shape": (1, channels, 6, 9)}
    return ImageProcessParam(**formats | numbers | fields)


def by_op(label, p, x, **options):
    return Case(OpType.ImageProcess, p, [x], "NHWC", label=label, tolerance=0, **options)


def by_class(label, p, x, layout="NHWC", dest=None, **options):
    settings = {
        "source_format": p.source_format.name,
        "dest_format": dest or p.dest_format.name,
        "filter": p.filter_type.name.lower(),
        "wrap": p.wrap.name.lower().removesuffix("_to_edge"),
        "padding_value": p.padding_value % 256,
        "mean": p.mean if len(p.mean) else 0,
        "normal": p.normal if len(p.normal) else 1,
        "uint8": p.output_type == DataType.DT_UINT8,
    }

    def convert(image):
        height = image.shape[0] * 2 // 3 if p.source_format.name.startswith("YUV_") else image.shape[0]
        arguments = (image.astype(np.uint8), (height, image.shape[1]), (6, 9), p.transform or IDENTITY)
        return oracle.call(runtime.convert, *arguments, **settings)

    def reference(x):
        if x.ndim == 3:
            return convert(x)
        if layout == "NHWC":
            return np.stack([convert(image) for image in x])
        return np.stack([convert(image) for image in x.transpose(0, 2, 3, 1)]).transpose(0, 3, 1, 2)

    return Case(OpType.ImageProcess, p, [x], layout, label=label, tolerance=0, reference=reference, **options)


BILINEAR, UINT8, QUICK = {"filter_type": FilterType.BILINEAR}, DataType.DT_UINT8, {"parity_only": True}
ZERO = {"wrap": WrapType.ZERO, "padding_value": -56}

CASES = [
    by_op("crop", table("BGR", "RGB", 3), pixels(1, 8, 11, 3), resized=[pixels(1, 7, 13, 3)]),
    by_op("extend", table("RGB", "GRAY", 1, **BILINEAR), pixels(1, 4, 5, 3), **QUICK),
    by_op("extend-zero", table("RGB", "BGR", 3, wrap=WrapType.ZERO), pixels(1, 4, 5, 3), **QUICK),
    by_op("alpha", table("BGRA", "RGBA", 4), pixels(1, 8, 11, 4), **QUICK),
    by_op("spare-channel", table("BGR", "RGB", 4), pixels(1, 8, 11, 3)),
    by_op("hsv", table("RGB", "HSV", 3, output_type=UINT8), pixels(1, 8, 11, 3)),
    by_class(
        "scale",
        table("BGR", "RGB", 3, SCALE, **BILINEAR, **ZERO),
        pixels(2, 8, 11, 3),
        resized=[pixels(3, 5, 7, 3)],
    ),
    by_class("perspective", table("RGB", "GRAY", 1, TURN, **BILINEAR, **ZERO), pixels(2, 3, 8, 11), "NCHW"),
    by_class("scale", table("GRAY", "BGR", 3, SCALE, **BILINEAR), pixels(2, 1, 8, 11), "NC4HW4", **QUICK),
    by_class(
        "float-pixels",
        table("RGB", "BGR", 3, SCALE, **BILINEAR),
        pixels(2, 8, 11, 3).astype(np.float32),
        straight_through=True,
    ),
    by_class("nv21", table("YUV_NV21", "RGB", 3, SCALE), pixels(2, 12, 10, 1), resized=[pixels(2, 9, 14, 1)]),
    by_class(
        "bicubic-repeat",
        table("RGB", "RGB", 3, TURN, filter_type=FilterType.BICUBIC, wrap=WrapType.REPEAT),
        pixels(1, 8, 11, 3),
        **QUICK,
    ),
    by_class("absent-fields", table("BGR", "RGB", 3, (), mean=(), normal=()), pixels(1, 8, 11, 3), **QUICK),
    by_class("rank-3", table("BGR", "RGB", 3), pixels(8, 11, 3), **QUICK),
    by_class(
        "uint8-alpha", table("RGB", "RGB", 4, output_type=UINT8), pixels(1, 8, 11, 3), dest="RGBA", **QUICK
    ),
]
