import numpy as np
import torch
import torch.nn.functional as F

from mnn_torch.format.schema import (
    LRN,
    BatchNorm,
    DataFormat,
    GroupNorm,
    LayerNorm,
    MomentsParam,
    Normalize,
    OpType,
)
from tests.cases.case import Case, const, floats, variant

X, LARGER = floats(2, 6, 4, 5), floats(3, 6, 7, 5)
TOKENS = floats(3, 10, 1, 1)
GAIN, SHIFT = floats(6, low=0.5, high=2), floats(6, seed=1)
MEAN, VARIANCE = floats(6, seed=2), floats(6, low=0.1, high=2, seed=3)


def norm(axes, size=0, **fields):
    weights = {"gamma": floats(size, low=0.5, high=2), "beta": floats(size, seed=1)} if size else {}
    return LayerNorm(axis=axes, epsilon=1e-3, **weights | fields)


def layer_norm(label, table, x=X, layout="NCHW", **options):
    return variant(OpType.LayerNorm, label, table, [x], layout, **options)


def add_and_norm(graph, x, y):
    table = norm((-1,), 10, use_rms_norm=True)
    return graph.op(OpType.LayerNorm, table, x, y, outputs=2, default_dimention_format=DataFormat.NC4HW4)


def instance_norm(graph, x):
    statistics = graph.op(OpType.Moments, MomentsParam(dim=(2, 3)), x, outputs=2)
    return graph.op(
        OpType.InstanceNorm, BatchNorm(channels=6, slope_data=GAIN, bias_data=SHIFT), x, *statistics
    )


def in_torch(function, *args, nhwc=False, **kwargs):
    """A reference that calls ``function(x, *args)`` on tensors."""

    def reference(x):
        x = torch.tensor(x).movedim(-1, 1) if nhwc else torch.tensor(x)
        y = function(x, *(torch.tensor(a) if isinstance(a, np.ndarray) else a for a in args), **kwargs)
        return (y.movedim(1, -1) if nhwc else y).numpy()

    return reference


def shifted_group_norm(x, shift):
    return F.silu(torch.tensor(GROUPED(x + shift[..., None, None]))).numpy()


GROUPED = in_torch(F.group_norm, 3, GAIN, SHIFT, 1e-3)
GROUPS = {"group": 3, "epsilon": 1e-3, "gamma": GAIN, "beta": SHIFT}
BATCH = BatchNorm(channels=6, slope_data=GAIN, bias_data=SHIFT, mean_data=MEAN, var_data=VARIANCE)

CASES = [
    Case(OpType.LayerNorm, norm((-1,), 5), [X], resized=[LARGER]),
    Case(OpType.LayerNorm, norm((2, 3)), [X], label="plain", resized=[LARGER]),
    Case(OpType.LayerNorm, norm((-1,), 5, use_rms_norm=True), [X], label="rms", resized=[LARGER]),
    Case(OpType.LayerNorm, norm((-1,), group=3), [X], label="groups", resized=[LARGER]),
    layer_norm("two-axes", norm((-2, -1), 20), layout="NHWC"),
    layer_norm("channels", norm((1,), 6)),
    layer_norm("middle-axes", norm((1, 2), 24, use_rms_norm=True)),
    layer_norm("rms-unbiased", norm((3,), 5, use_rms_norm=True, beta=np.zeros(5, np.float32))),
    layer_norm("rms-plain", norm((-1,), use_rms_norm=True)),
    layer_norm("gain-alone", norm((-1,), gamma=floats(5))),
    layer_norm("weighted-groups", norm((-1,), 40, group=3)),
    layer_norm("channel-groups", LayerNorm(axis=(-1,), **GROUPS), reference=GROUPED),
    layer_norm("tokens", norm((-1,), 10), TOKENS, "NC4HW4"),
    variant(OpType.LayerNorm, "residual", add_and_norm, [TOKENS, TOKENS[::-1] * 2], "NC4HW4"),
    Case(
        OpType.GroupNorm,
        GroupNorm(b_swish=1, **GROUPS),
        [X, floats(2, 6)],
        resized=[LARGER, floats(3, 6)],
        reference=shifted_group_norm,
    ),
    variant(OpType.GroupNorm, "alone", GroupNorm(**GROUPS), [X], "NC4HW4", reference=GROUPED),
    variant(
        OpType.GroupNorm, "plain", GroupNorm(group=2, epsilon=1e-5), [X], reference=in_torch(F.group_norm, 2)
    ),
    Case(
        OpType.BatchNorm,
        BATCH,
        [X],
        "NC4HW4",
        resized=[LARGER],
        reference=in_torch(F.batch_norm, MEAN, VARIANCE, GAIN, SHIFT, eps=1e-3),
    ),
    variant(
        OpType.BatchNorm,
        "last",
        BATCH,
        [floats(2, 3, 4, 6)],
        "NHWC",
        reference=in_torch(F.batch_norm, MEAN, VARIANCE, GAIN, SHIFT, eps=1e-3, nhwc=True),
    ),
    Case(
        OpType.InstanceNorm,
        instance_norm,
        [X],
        "NC4HW4",
        resized=[LARGER],
        reference=in_torch(F.instance_norm, None, None, GAIN, SHIFT, eps=1e-3),
    ),
    Case(OpType.Normalize, Normalize(eps=0.01, scale=GAIN), [X], "NC4HW4", resized=[LARGER]),
    variant(OpType.Normalize, "spatial", Normalize(across_spatial=1, eps=0.01, scale=GAIN), [X]),
    variant(
        OpType.Normalize,
        "shared",
        Normalize(channel_shared=1, scale=np.ones(1, np.float32)),
        [X],
        "NHWC",
        reference=in_torch(F.normalize, nhwc=True),
    ),
    Case(OpType.LRN, LRN(local_size=3, alpha=0.7, beta=0.75, bias=2), [X], "NC4HW4", resized=[LARGER]),
    Case(
        OpType.LRN,
        LRN(region_type=1, local_size=3, alpha=0.7, beta=0.75),
        [X],
        label="within",
        resized=[LARGER],
    ),
    variant(OpType.LRN, "even", LRN(local_size=4, alpha=0.7, beta=0.5), [X], "NHWC"),
    Case(OpType.CosineSimilarity, None, [X, floats(*X.shape, seed=1), const(1)], resized=[LARGER, LARGER**2]),
    variant(OpType.CosineSimilarity, "tiny", None, [X / 200, X[::-1] / 200, const(1)], "NC4HW4"),
    Case(
        OpType.SpatialProduct, None, [X, floats(2, 1, 4, 5)], "NC4HW4", resized=[LARGER, floats(3, 1, 7, 5)]
    ),
]
