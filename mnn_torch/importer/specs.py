"""The description of a model's inputs and outputs, and the sizes to probe free dimensions at."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import torch

from ..format.errors import MNNError, printable
from ..format.ports import input_ops
from ..format.schema import DataFormat, DataType, Input, Net
from ..ops.layout import Layout
from . import limits

Shape = tuple[int, ...]

_DTYPES = {
    **dict.fromkeys(
        (DataType.DT_FLOAT, DataType.DT_DOUBLE, DataType.DT_HALF, DataType.DT_BFLOAT16), torch.float32
    ),
    **dict.fromkeys(
        (DataType.DT_INT32, DataType.DT_INT64, DataType.DT_BOOL, DataType.DT_QINT32), torch.int32
    ),
    **dict.fromkeys((DataType.DT_UINT8, DataType.DT_QUINT8), torch.uint8),
    **dict.fromkeys((DataType.DT_INT8, DataType.DT_QINT8), torch.int8),
}
_FREE_SIZES = (64, 224, 256, 320, 512, 32, 1)


class TensorSpec(NamedTuple):
    """An input or output, in the file's own axis order. A free dimension is -1."""

    name: str
    shape: Shape
    dtype: torch.dtype
    layout: Layout

    @property
    def channel_axis(self) -> int:
        return len(self.shape) - 1 if self.layout == "NHWC" else 1


def dtype_of(data_type: DataType) -> torch.dtype:
    """The type that MNN computes in for a declared one."""
    if data_type not in _DTYPES:
        raise MNNError(f"element type {data_type.name} is not one that MNN runs")
    return _DTYPES[data_type]


def layout_of(data_format: DataFormat) -> Layout:
    if data_format not in (DataFormat.NCHW, DataFormat.NHWC, DataFormat.NC4HW4):
        raise MNNError(f"layout {data_format.name} is not one that MNN runs")
    return cast(Layout, data_format.name)


def input_specs(net: Net) -> list[TensorSpec]:
    """The inputs that a file declares."""
    specs = []
    for op in input_ops(net):
        if (
            not isinstance(op.main, Input)
            or len(op.output_indexes) != 1
            or len(op.main.dims) > limits.MAX_RANK
        ):
            raise MNNError(f"input '{printable(op.name)}' has no valid description")
        shape = tuple(size if size > 0 else -1 for size in op.main.dims)
        name = net.tensor_name[op.output_indexes[0]]
        specs.append(TensorSpec(name, shape, dtype_of(op.main.dtype), layout_of(op.main.dformat)))
    return specs


def probe_shapes(specs: Sequence[TensorSpec], given: Mapping[str, Sequence[int]]) -> Iterator[list[Shape]]:
    """Input shapes to try, likeliest first. The later ones free a leading 1, which may stand for a symbol."""
    seen = []
    for free_first in (False, True):
        for size in _FREE_SIZES:
            shapes = [tuple(given[s.name]) if s.name in given else _fill(s, size, free_first) for s in specs]
            if shapes not in seen:
                seen.append(shapes)
                yield shapes


def _fill(spec: TensorSpec, size: int, free_first: bool) -> Shape:
    shape = [size if stored < 0 else stored for stored in spec.shape]
    if shape and spec.shape[0] in (1, -1):
        shape[0] = size if free_first else 1
    if len(shape) == 4 and spec.shape[spec.channel_axis] < 0:
        shape[spec.channel_axis] = min(size, 3)
    return tuple(shape)
