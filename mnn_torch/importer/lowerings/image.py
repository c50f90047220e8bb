"""The ImageProcess op, with the meaning of MNN's class of that name."""

import warnings

import torch
import torch.nn.functional as F

from ... import ops
from ...format.schema import DataType, FilterType, ImageProcessParam, OpType, WrapType
from ...ops.image import colour
from ..builder import Builder
from ..registry import lowers
from ..values import Value

_IDENTITY = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
_DTYPES = {
    DataType.DT_INVALID: torch.float32,
    DataType.DT_FLOAT: torch.float32,
    DataType.DT_UINT8: torch.uint8,
}


@lowers(OpType.ImageProcess)
def image_process(b: Builder, p: ImageProcessParam, x: Value, *drawing: Value) -> Value:
    if p.draw or drawing:
        raise ValueError("draw mode is not supported: MNN 3.6.1 draws nothing and returns garbage")
    if len(p.shape) != 4 or len(p.transform) > 9:
        found = f"{len(p.shape)} and {len(p.transform)}"
        raise ValueError(f"expected a shape of 4 numbers and a transform of at most 9, got {found}")
    if p.output_type not in _DTYPES:
        raise ValueError(f"expected a float or uint8 output, got {p.output_type.name}")
    dtype, dest = _DTYPES[p.output_type], p.dest_format.name
    channels, height, width = map(int, p.shape[1:])
    if channels == 4 and dtype == torch.uint8 and dest in ("RGB", "BGR"):
        dest += "A"
    spare = channels - colour.channels(dest)
    if spare and (channels != 4 or dtype == torch.uint8):
        raise ValueError(f"{dest} has {colour.channels(dest)} channels, but the shape asks for {channels}")

    matrix = (*map(float, p.transform), *_IDENTITY[len(p.transform) :])
    if matrix != _IDENTITY or p.padding_value:
        warnings.warn(
            "An ImageProcess op has a transform or a padding value. They are applied here, as MNN's "
            "ImageProcess class applies them, but the op in MNN 3.6.1 ignores both.",
            stacklevel=1,
        )
    layout = "NHWC" if x.rank == 3 else x.layout  # MNN reads three axes as (H, W, C) under any tag.
    process = ops.ImageProcess(
        (height, width),
        source_format=p.source_format.name,  # type: ignore[arg-type]
        dest_format=dest,  # type: ignore[arg-type]
        filter="bilinear" if p.filter_type == FilterType.BILINEAR else "nearest",
        wrap="zero" if p.wrap == WrapType.ZERO else "clamp",
        padding_value=p.padding_value & 255,
        matrix=matrix,
        mean=[*map(float, p.mean), 0, 0, 0, 0][:4],
        normal=[*map(float, p.normal), 1, 1, 1, 1][:4],
        dtype=dtype,
        layout=layout,
    )
    y = b.layer(process, x)
    return b.call(F.pad, y, [0, spare] if layout == "NHWC" else [0, 0, 0, 0, 0, spare]) if spare else y
