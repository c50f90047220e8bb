import torch
import torch.nn.functional as F

from mnn_torch.format.schema import AvgPoolCountType, OpType, Pool, Pool3D, PoolPadType, PoolType
from tests.cases.case import Case, floats

MAX, AVERAGE = PoolType.MAXPOOL, PoolType.AVEPOOL
SAME, VALID = PoolPadType.SAME, PoolPadType.VALID
INCLUDE, EXCLUDE = AvgPoolCountType.INCLUDE_PADDING, AvgPoolCountType.EXCLUDE_PADDING
IMAGE, OTHER = floats(2, 5, 7, 8), floats(3, 5, 10, 9)


def table(kind, kernel=(3, 2), stride=(2, 2), **fields):
    return Pool(
        type=kind, kernel_y=kernel[0], kernel_x=kernel[1], stride_y=stride[0], stride_x=stride[1], **fields
    )


def pool(label, p, x=None, layout="NC4HW4", *, op=OpType.Pooling, full=False, **options):
    if x is None:
        x, options = IMAGE, {"resized": [OTHER]} | options
    label = f"{p.type.name}-{label}"
    return Case(op, p, [x], layout, label=label, parity_only=not full, **options)


def volume(label, kind, batch=1, **options):
    fields = {key: options.pop(key) for key in ("pad_type", "is_global") if key in options}
    pads = (0, 0, 0) if fields else (1, 1, 0)
    p = Pool3D(type=kind, kernels=(2, 3, 2), strides=(1, 2, 2), pads=pads, **fields)
    x, resized = floats(batch, 3, 4, 5, 6), [floats(batch, 3, 5, 8, 7)]
    return pool(label, p, x, op=OpType.Pooling3D, resized=resized, **options)


def gradient(label, p, forward, *, own_reference=False, **options):
    def operands(x):
        pooled = forward(torch.tensor(x)).numpy()
        # Lowered a little, so that finite differences do not change which element is the maximum.
        return [x, pooled - 1e-5, floats(*pooled.shape, seed=1)]

    def reference(x, _, given):
        return torch.autograd.functional.vjp(forward, torch.tensor(x), torch.tensor(given))[1].numpy()

    options |= {"resized": operands(OTHER), "reference": reference if own_reference else None}
    return Case(OpType.PoolGrad, p, operands(IMAGE), "NC4HW4", label=f"{p.type.name}-{label}", **options)


def torch_indices(*settings):
    return lambda x: [y.numpy() for y in F.max_pool2d(torch.tensor(x), *settings, return_indices=True)]


GEOMETRIES = {
    "floor": {"ceil_model": False, "pad_y": 1},
    "ceil": {},
    "ceil-past-the-end": {"kernel": (2, 2), "stride": (3, 3), "pad_y": 1, "pad_x": 1},
    "wide-padding": {"pad_y": 3, "pad_x": 2},
    "pads": {"pads": (1, 0, 2, 1), "ceil_model": False},
    "pads-counted": {"pads": (1, 0, 2, 1), "count_type": INCLUDE},
    "not-counted": {"pad_y": 1, "pad_x": 1, "count_type": EXCLUDE},
    "same": {"pad_type": SAME},
    "same-counted": {"pad_type": SAME, "kernel": (4, 5), "count_type": INCLUDE},
    "same-unit-stride": {"pad_type": SAME, "kernel": (3, 5), "stride": (1, 1)},
    "same-sparse": {"pad_type": SAME, "kernel": (1, 2), "stride": (4, 5)},
    "valid": {"pad_type": VALID},
    "oversized": {"kernel": (9, 12), "ceil_model": False},
    "global": {"is_global": True, "kernel": (0, 0), "stride": (0, 0)},
}
FULL = {(MAX, "floor"), (MAX, "same"), (AVERAGE, "pads"), (AVERAGE, "ceil"), (AVERAGE, "global")}

CASES = [
    *(
        pool(label, table(kind, **fields), full=(kind, label) in FULL)
        for kind in PoolType
        for label, fields in GEOMETRIES.items()
    ),
    *(pool("", table(MAX), layout=layout) for layout in ("NCHW", "NHWC")),
    *(
        pool("rank-3", table(kind, (3, 1), (2, 1), pad_y=1, pads=(1, 2)), floats(2, 5, 9))
        for kind in PoolType
    ),
    pool("indices", table(MAX, ceil_model=False), outputs=2, full=True, reference=torch_indices((3, 2), 2)),
    pool(
        "indices-padded",
        table(MAX, ceil_model=False, pad_y=1, pad_x=1),
        outputs=2,
        reference=torch_indices((3, 2), 2, 1),
    ),
    pool("indices-global", table(MAX, is_global=True), IMAGE, outputs=2, reference=torch_indices((7, 8))),
    *(volume("", kind, full=True) for kind in PoolType),
    *(volume(mode.name, kind, pad_type=mode) for kind in PoolType for mode in (SAME, VALID)),
    *(volume("global", kind, is_global=True) for kind in PoolType),
    # MNN fills only the first item of a batch.
    volume(
        "batch",
        MAX,
        2,
        reference=lambda x: F.max_pool3d(torch.tensor(x), (2, 3, 2), (1, 2, 2), (1, 1, 0)).numpy(),
    ),
    *(
        pool(f"global-rank-{x.ndim}", Pool3D(type=AVERAGE, is_global=True), x, op=OpType.Pooling3D)
        for x in (IMAGE, floats(2, 5, 9))
    ),
    gradient("", table(MAX, ceil_model=False), lambda x: F.max_pool2d(x, (3, 2), 2)),
    # MNN shifts the gradient of a maximum by the padding.
    gradient(
        "padded",
        table(MAX, pad_y=1),
        lambda x: F.max_pool2d(x, (3, 2), 2, (1, 0)),
        own_reference=True,
        parity_only=True,
    ),
    gradient(
        "padded", table(AVERAGE, pad_y=1), lambda x: F.avg_pool2d(x, (3, 2), 2, (1, 0)), parity_only=True
    ),
    gradient("global", table(MAX, is_global=True), lambda x: x.amax((2, 3), True), parity_only=True),
    gradient("global", table(AVERAGE, is_global=True), lambda x: x.mean((2, 3), True), parity_only=True),
]
