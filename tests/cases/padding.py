import numpy as np

from mnn_torch.format.schema import Crop, OpType, PadParam, PadValueMode
from tests.cases.case import Case, const, floats, given, ints

IMAGE, OTHER = floats(2, 3, 5, 6), floats(3, 3, 7, 4)
SPATIAL, INNER = [[0, 0], [0, 0], [1, 2], [3, 0]], [[0, 0], [2, 1], [1, 2], [0, 0]]
CONSTANT, REFLECT, SYMMETRIC, EDGE = PadValueMode


def pad(label, mode, *operands, layout="NCHW", full=False, **options):
    table = None if mode is None else PadParam(mode=mode)
    label = f"{mode.name}-{label}" if table else label
    return Case(
        OpType.Padding,
        table,
        list(operands),
        layout,
        label=label,
        tolerance=0,
        parity_only=not full,
        **options,
    )


def numpy_pad(mode):
    return lambda x, pads: np.pad(x, pads, mode.name.lower())


def crop(label, like, full=False, **fields):
    operands = [IMAGE, floats(*like)]
    return Case(
        OpType.Crop,
        Crop(**fields),
        operands,
        "NC4HW4",
        label=label,
        tolerance=0,
        parity_only=not full,
        resized=[floats(3, 3, 7, 8), floats(*like[:2], 4, 5)],
    )


CASES = [
    *(
        pad("spatial", mode, IMAGE, const(SPATIAL), resized=[OTHER], full=mode in (CONSTANT, REFLECT))
        for mode in PadValueMode
    ),
    *(
        pad("", mode, IMAGE, const(INNER), layout="NHWC", resized=[OTHER], full=mode == SYMMETRIC)
        for mode in PadValueMode
    ),
    *(pad("int", mode, ints(4, 5), const([1, 2, 2, 0])) for mode in PadValueMode),
    pad("no-table", None, IMAGE, const(INNER), layout="NC4HW4"),
    pad("value", CONSTANT, IMAGE, const(SPATIAL), const(1.5)),
    pad("given-value", CONSTANT, IMAGE, const(SPATIAL), given([1.5]), full=True),
    pad("given-pads", CONSTANT, IMAGE, given(SPATIAL)),
    pad("given-pads", REFLECT, IMAGE, given(SPATIAL)),
    pad("mixed-signs", CONSTANT, IMAGE, const([[0, 0], [0, 0], [-1, 2], [1, -2]])),
    # MNN's result is scrambled or undefined in these.
    pad(
        "negative",
        CONSTANT,
        IMAGE,
        const([[0, 0], [0, 0], [-1, 0], [0, -2]]),
        reference=lambda x, _: x[:, :, 1:, :-2],
    ),
    *(
        pad("every-axis", mode, IMAGE, const([[1, 1], [2, 1], [1, 2], [9, 14]]), reference=numpy_pad(mode))
        for mode in (REFLECT, SYMMETRIC, EDGE)
    ),
    pad("one-element", REFLECT, floats(2, 1), const([[0, 0], [2, 1]]), reference=numpy_pad(REFLECT)),
    crop("", (1, 1, 3, 4), full=True, axis=2, offset=(1, 2)),
    crop("one-offset", (1, 2, 3, 4), axis=1, offset=(1,)),
]
