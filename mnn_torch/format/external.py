"""Weights kept in a side file: moving them into the records and out again.

``external`` is an offset and the sizes of consecutive parts; see ``source/core/OpCommonUtils.cpp``.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .decode import has_codes
from .errors import MNNError
from .graphs import all_ops, label
from .schema import (
    Blob,
    Convolution2D,
    Convolution3D,
    DataType,
    GroupNorm,
    LayerNorm,
    Net,
    Op,
    OpType,
    Scale,
    ScaleStorageType,
    Table,
)
from .slots import slots

Fetch = Callable[[str, int, int], bytes]
"""Takes an op's ``external_path`` (empty for the model's own side file), an offset and a size."""

_BLOB_FIELDS = {
    DataType.DT_FLOAT: "float32s",
    DataType.DT_INT32: "int32s",
    DataType.DT_INT8: "int8s",
    DataType.DT_UINT8: "uint8s",
    DataType.DT_QUINT8: "uint8s",
    DataType.DT_BFLOAT16: "uint8s",
    DataType.DT_HALF: "uint8s",
}
_CONVOLUTIONS = (
    OpType.Convolution,
    OpType.ConvolutionDepthwise,
    OpType.Deconvolution,
    OpType.DeconvolutionDepthwise,
)
_SMALL_BLOB = 1024
_FLOAT_IN_SIDE_FILE = 8
"""The ``IDSTQuan.type`` of float weights that MNN has not loaded yet."""


def inline(net: Net, fetch: Fetch) -> bool:
    """Move all side-file data into the records of ``net``, and tell whether there was any."""
    found = False
    for op in all_ops(net):
        # Like MNN, ignore an offset with no size after it.
        if len(getattr(op.main, "external", ())) > 1:
            try:
                _inline(op, fetch)
            except MNNError as error:
                raise MNNError(f"{error} (needed by {label(op)})") from None
            found = True
        if hasattr(op.main, "external"):
            op.main.external = ()
        op.external_path = ""
    return found


def externalize(net: Net, start: int = 0) -> tuple[Net, list[memoryview]]:
    """A copy of ``net`` without its large weights, and the parts to write in order to ``MODEL.weight``.

    Only what MNN loads from a side file moves; the rest stays in the model. The first part goes at
    the offset ``start``.
    """
    parts: list[memoryview] = []
    end = start

    def move(op: Op) -> Op:
        nonlocal end
        if not is_movable(op):
            return op
        p = copy.copy(op.main)
        if isinstance(p, Convolution2D):
            p.quan_parameter = copy.copy(p.quan_parameter)
        p.external = (end,)
        for record, field in _fields(p):
            array = np.ascontiguousarray(getattr(record, field), _dtype(record, field)).reshape(-1)
            setattr(record, field, np.empty(0, array.dtype))
            if array.size or not isinstance(p, Scale):
                parts.append(array.view(np.uint8).data)
                p.external += (array.nbytes,)
                end += array.nbytes
        return replace(op, main=p)

    ops = [move(op) for op in net.oplists]
    subgraphs = [replace(graph, nodes=[move(op) for op in graph.nodes]) for graph in net.subgraphs]
    return replace(net, oplists=ops, subgraphs=subgraphs), parts


def _inline(op: Op, fetch: Fetch) -> None:
    p = op.main
    offset, *sizes = p.external
    if isinstance(p, Convolution2D) and p.quan_parameter and p.quan_parameter.type == _FLOAT_IN_SIDE_FILE:
        p.quan_parameter = None
    if isinstance(p, Blob) and p.data_type not in _BLOB_FIELDS:
        raise MNNError(f"a side file cannot hold constants of type {p.data_type.name}")
    for (record, field), size in zip(_fields(p), sizes, strict=False):
        dtype = _dtype(record, field)
        if offset < 0 or size < 0 or size % dtype.itemsize:
            raise MNNError(
                f"corrupt: {size:,} bytes at offset {offset:,} of the side file cannot be '{field}'"
            )
        if size and not len(getattr(record, field)):
            setattr(record, field, np.frombuffer(fetch(op.external_path, offset, size), dtype))
        offset += size


def _fields(p: Table) -> list[tuple[Table, str]]:
    """The record and the field that each part fills."""
    match p:
        case Convolution2D(quan_parameter=quan) if quan is not None:
            scales = "alpha_fp16" if quan.scale_storage == ScaleStorageType.FP16 else "alpha"
            return [(quan, "buffer"), (quan, scales), (p, "bias"), (quan, "index")]
        case Convolution2D() | Convolution3D():
            return [(p, "weight"), (p, "bias")]
        case LayerNorm() | GroupNorm():
            return [(p, "gamma"), (p, "beta")]
        case Scale():
            return [(p, "scale_data"), (p, "bias_data")]
    assert isinstance(p, Blob)
    return [(p, _BLOB_FIELDS[p.data_type])]


def _dtype(record: Table, field: str) -> np.dtype[Any]:
    return next(np.dtype(slot.element) for slot in slots(type(record)) if slot.name == field)


def is_movable(op: Op) -> bool:
    """Whether MNN loads the weights of ``op`` from a side file."""
    match p := op.main:
        case Convolution2D(quan_parameter=quan) if op.type in _CONVOLUTIONS:
            if len(op.input_indexes) > 1 or p.sparse_parameter is not None:
                return False
            # For encoded weights, MNN makes up the zeros of a bias that has no bytes.
            if not len(p.bias) and (quan is None or op.type != OpType.Convolution or p.symmetric_quan):
                return False
            if quan is None:
                return len(p.weight) > 0
            # With a calibrated input MNN reads the scales as float32, whatever their storage.
            misread = has_codes(p) and quan.scale_in != 0 and quan.scale_storage == ScaleStorageType.FP16
            return len(quan.buffer) > 0 and not misread
        case LayerNorm():
            return len(p.gamma) > 0 and len(p.beta) > 0
        case Scale():
            return len(p.scale_data) > 0
        case Blob() if p.data_type in _BLOB_FIELDS and p.data_type != DataType.DT_HALF:
            return bool(np.size(getattr(p, _BLOB_FIELDS[p.data_type])) > _SMALL_BLOB)
    return False
