from dataclasses import replace

import numpy as np

from mnn_torch.format.schema import (
    CropAndResize,
    CropAndResizeMethod,
    OpType,
    PoolType,
    RoiParameters,
)
from tests.cases.case import UNTRACEABLE, Case, const, floats, given

C4 = "NC4HW4"
X, LARGER = floats(2, 5, 9, 11), floats(3, 5, 12, 7)
IMAGES = np.int32([1, 0, 1, 0, 1])
# Inside, larger than the map, partly outside, smaller than a pixel, and wholly outside.
BOXES = np.float32(
    [
        [2.3, 1.2, 15.4, 12.7],
        [-5.3, -4.1, 30.2, 27.9],
        [14.2, 9.4, 26.1, 22.3],
        [6.1, 6.3, 6.8, 7.2],
        [40, 41, 52, 53],
    ]
)
ROIS = np.concatenate([IMAGES[:, None], BOXES], 1, dtype=np.float32)


def variation(case, label, table=None, operands=None, **fields):
    changes = {"table": table or case.table, "operands": operands or case.operands, "resized": None}
    return replace(case, **{"label": label, "parity_only": True} | changes | fields)


def channels_last(case):
    """MNN reads every image as packed, so the packed row says what the other layouts mean."""
    x, *rest = case.operands
    operands = [x.data.transpose(0, 2, 3, 1), *rest]
    reference = lambda *_: case.expected()[0].transpose(0, 2, 3, 1)  # noqa: E731
    return variation(case, "", operands=operands, layout="NHWC", reference=reference)


def roi(**fields):
    return RoiParameters(**{"pooled_height": 2, "pooled_width": 3, "spatial_scale": 0.5} | fields)


def random_rois(count):
    low = floats(count, 2, low=-4, high=40)
    return np.concatenate([np.zeros((count, 1)), low, low + floats(count, 2, low=0, high=60, seed=1)], 1)


GRADIENT = floats(5, 5, 2, 3)
POOL = Case(
    OpType.ROIPooling,
    roi(),
    [X, const(ROIS)],
    C4,
    resized=[LARGER],
    data_dependent=True,
    tolerance=0,
    gaps=UNTRACEABLE,
)
POOLING = [
    POOL,
    channels_last(POOL),
    variation(POOL, "packed-rois", operands=[X, ROIS[..., None, None]]),
    variation(
        POOL, "seven-bins", roi(pooled_height=7, pooled_width=7), [floats(1, 2, 40, 40), random_rois(50)]
    ),
    variation(POOL, "halves", operands=[X, const(np.float32([[0, -1, 1, 5, 9], [1, 9, 9, 3, 3]]))]),
    variation(POOL, "backward", roi(output_grad=True), [X, const(ROIS), GRADIENT], tolerance=1e-6),
]

REGIONS = [given(BOXES, "NCHW"), given(IMAGES, "NCHW")]
ALIGN = Case(
    OpType.ROIAlign, roi(sampling_ratio=2), [X, *REGIONS], C4, resized=[LARGER, BOXES[:3], IMAGES[:3]]
)
ALIGNING = [
    ALIGN,
    channels_last(ALIGN),
    variation(ALIGN, "five-columns", operands=[X, given(ROIS, "NCHW")]),
    variation(ALIGN, "adaptive", roi(), parity_only=False, data_dependent=True, gaps=UNTRACEABLE),
    *(
        variation(
            ALIGN,
            f"{kind.name}-{samples}-{'aligned' if aligned else 'legacy'}{'-backward' * backward}",
            roi(pool_type=kind, sampling_ratio=samples, aligned=aligned, output_grad=backward),
            [X, *REGIONS, *[GRADIENT] * backward],
        )
        for kind in (PoolType.AVEPOOL, PoolType.MAXPOOL)
        for samples, aligned in ((0, False), (0, True), (3, True))
        for backward in (False, True)
    ),
]

PICTURE = floats(2, 9, 11, 3)
CROPS = np.float32([[0.12, 0.23, 0.81, 0.94], [-0.21, 0.335, 0.72, 1.27], [0.91, 0.83, 0.14, 0.07]])
CROP = Case(
    OpType.CropAndResize,
    CropAndResize(extrapolation_value=0.5),
    [PICTURE, CROPS, IMAGES[:3], const([4, 5])],
    "NHWC",
    resized=[floats(3, 6, 7, 3), CROPS[:2], IMAGES[:2]],
)
WHOLE = np.concatenate([floats(40, 2, low=0), np.ones((40, 2))], 1)
CROPPING = [
    CROP,
    variation(CROP, "nearest", CropAndResize(method=CropAndResizeMethod.NEAREST)),
    variation(CROP, "one-pixel", operands=[PICTURE, CROPS, IMAGES[:3], given([1, 1])]),
    variation(CROP, "no-such-image", operands=[PICTURE, CROPS, np.int32([2, -1, 0]), const([4, 5])]),
    variation(CROP, "to-the-edge", operands=[PICTURE, WHOLE, np.zeros(40, np.int32), const([7, 12])]),
]


CASES = [*POOLING, *ALIGNING, *CROPPING]
