"""The inputs that a file declares, and the sizes to probe free dimensions at."""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple, cast

import torch

from ..format.errors import MNNError, printable
from ..format.interface import input_ops
from ..format.schema import Convolution2D, DataFormat, DataType, Input, Net
from ..graph.specs import Shape, TensorSpec
from ..ops.layout import Layout
from . import limits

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
_MOST_SIGNALS = 4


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


class Attempt(NamedTuple):
    """Inputs to probe a graph with. Unless it is ``exact``, sizes that do not fit are passed over."""

    specs: list[TensorSpec]
    shapes: list[Shape]
    exact: bool = True


def first_channels(net: Net) -> int:
    """The channels that the first convolution or linear layer takes, or 0."""
    tables = (op.main.common for op in net.oplists if isinstance(op.main, Convolution2D))
    return next((common.input_count for common in tables if common and common.input_count > 0), 0)


def attempts(specs: list[TensorSpec], given: Collection[str] = (), channels: int = 0) -> Iterator[Attempt]:
    """What to probe with, likeliest first. The specs that ``given`` names are taken as they are.

    A stored leading 1 may stand for a symbol, and no stored shape for a scalar or for an unknown rank.
    ``channels`` is a likely size for a free axis of channels or features.
    """
    seen: list[Attempt] = []
    for free_first, size in itertools.product((False, True), _FREE_SIZES):
        shapes = [spec.shape if spec.name in given else _fill(spec, size, free_first) for spec in specs]
        if Attempt(specs, shapes) not in seen:
            seen.append(Attempt(specs, shapes))
            yield seen[-1]
    if any(len(spec.shape) == 3 and spec.shape[2] < 0 for spec in specs):
        yield Attempt(specs, [spec.shape if spec.name in given else _as_picture(spec) for spec in specs])
    for shapes in _uneven_shapes(specs, channels):
        shapes = [spec.shape if spec.name in given else s for spec, s in zip(specs, shapes, strict=True)]
        if Attempt(specs, shapes) not in seen:
            seen.append(Attempt(specs, shapes))
            yield seen[-1]
    if shapeless := [spec for spec in specs if not spec.shape and spec.name not in given]:
        for rank in (4, 3, 2):
            yield from attempts(
                [s._replace(shape=(-1,) * rank) if s in shapeless else s for s in specs], given, channels
            )
    elif any(-1 in spec.shape for spec in specs):
        yield seen[0]._replace(exact=False)  # Ranks and dtypes can be found even if no size fits.


def _uneven_shapes(specs: list[TensorSpec], channels: int) -> Iterator[list[Shape]]:
    """Shapes for graphs whose free sizes cannot all be equal."""
    large, small = ([_fill(spec, size, False) for spec in specs] for size in (_FREE_SIZES[0], 1))
    for axis in (1, -1) if channels else ():
        yield [
            tuple(
                channels if i == axis % len(shape) and spec.shape[i] < 0 else n for i, n in enumerate(shape)
            )
            for spec, shape in zip(specs, large, strict=True)
        ]
    # A signal of some length beside recurrent states, whose free axis is the batch.
    for i in range(min(len(specs), _MOST_SIGNALS)):
        yield [*small[:i], large[i], *small[i + 1 :]]


def _fill(spec: TensorSpec, size: int, free_first: bool) -> Shape:
    shape = [size if stored < 0 else stored for stored in spec.shape]
    if shape and spec.shape[0] in (1, -1):
        shape[0] = size if free_first else 1
    if len(shape) == 4 and spec.shape[spec.channel_axis] < 0:
        shape[spec.channel_axis] = min(size, 3)
    return tuple(shape)


def _as_picture(spec: TensorSpec) -> Shape:
    """The shape for an input that may be (height, width, channels) or (height, width), with no batch."""
    shape = _fill(spec, _FREE_SIZES[0], len(spec.shape) in (2, 3) and -1 in spec.shape)
    return (*shape[:2], 3) if len(shape) == 3 and spec.shape[2] < 0 else shape
