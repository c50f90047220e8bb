from mnn_torch.format.schema import OpType, Scale
from tests.cases.case import Case, floats

WEIGHT, BIAS = floats(5, seed=1), floats(5, seed=2)
TABLE = Scale(channels=5, scale_data=WEIGHT, bias_data=BIAS)


def scale(label, *shape, table=TABLE, layout="NC4HW4", **options):
    return Case(OpType.Scale, table, [floats(*shape)], layout, label=label, tolerance=1e-6, **options)


CASES = [
    scale("rank-4", 2, 5, 3, 4, resized=[floats(3, 5, 6, 7)]),
    scale("no-bias", 2, 5, 3, table=Scale(channels=1, scale_data=WEIGHT)),
    scale("rank-2", 2, 5, parity_only=True),
    scale("rank-5", 2, 5, 2, 3, 4, parity_only=True),
    # MNN's kernel assumes packed storage.
    scale("", 2, 3, 4, 5, layout="NHWC", reference=lambda x: x * WEIGHT + BIAS),
    scale(
        "", 2, 5, 3, layout="NCHW", reference=lambda x: x * WEIGHT[:, None] + BIAS[:, None], parity_only=True
    ),
]
