"""GridSample."""

import numpy as np
import torch
import torch.nn.functional as F

from mnn_torch.format.schema import (
    BorderMode,
    GridSample,
    OpType,
    SampleMode,
)
from tests.cases.case import Case, Operand, const, floats, given
from tests.cases.regions import C4, LARGER, X, channels_last, variation


def grid(*shape):
    return given(floats(*shape, low=-1.4, high=1.4), "NCHW")


def grid_rows():
    flat, solid = [X, grid(2, 4, 3, 2)], [floats(2, 5, 3, 4, 6), grid(2, 2, 4, 3, 3)]
    backward = [floats(2, 5, 4, 3), flat[1], const(X.shape)]
    resized = {"2d": [LARGER, grid(3, 5, 6, 2).data]}
    for name, operands in {"2d": flat, "3d": solid, "backward": backward}.items():
        for mode in SampleMode:
            for padding, corners in zip(BorderMode, (False, False, True, True), strict=True):
                table = GridSample(
                    mode=mode, padding_mode=padding, align_corners=corners, backward=name == "backward"
                )
                full = padding == BorderMode.ZEROS and (mode == SampleMode.BILINEAR or name == "2d")
                options = {"label": f"{name}-{mode.name}-{padding.name}", "parity_only": not full}
                yield Case(OpType.GridSample, table, operands, C4, resized=resized.get(name), **options)


def volume_gradient(gradient, points, shape):
    x = torch.zeros(*shape, requires_grad=True)
    F.grid_sample(x, torch.tensor(points), align_corners=False).backward(torch.tensor(gradient))
    return x.grad.numpy()


GRIDS = list(grid_rows())
HALVES = Operand(np.float32(np.mgrid[-4:5, -4:5].T[None] / 4), layout="NCHW")
CASES = [
    *GRIDS,
    channels_last(GRIDS[0]),
    variation(GRIDS[0], "corners", GridSample(align_corners=True)),
    variation(GRIDS[0], "halves", GridSample(mode=SampleMode.NEAREST), [floats(1, 2, 4, 8), HALVES]),
    variation(
        GRIDS[0],
        "3d-backward",
        GridSample(backward=True),
        [floats(2, 5, 2, 4, 3), grid(2, 2, 4, 3, 3), const([2, 5, 3, 4, 6])],
        reference=volume_gradient,
    ),
]
