"""Weights and constants as arrays, and arrays back into records."""

import numpy as np

from .blobs import blob_array, make_blob, reencode_blob
from .decode import Codes, Encoding, code_bits, conv_codes, conv_weight, has_codes, weight_count
from .encode import encode_conv, reencode_conv
from .errors import MNNError
from .schema import Blob, Convolution2D, DataType, Op, Table

__all__ = [
    "Codes",
    "blob_array",
    "conv_codes",
    "conv_weight",
    "encode_conv",
    "has_codes",
    "make_blob",
    "reencode_blob",
    "reencode_conv",
    "storage",
    "weight_count",
]

_TYPE_NAMES = {DataType.DT_FLOAT: "float32", DataType.DT_HALF: "fp16"}


def storage(op: Op) -> str:
    """How an op keeps its weights: "float32", "fp16", "int4", "int8 sparse", "none" and so on.

    It decodes nothing and never raises; weights with an unreadable header are "invalid".
    """
    p = op.main
    if isinstance(p, Convolution2D):
        try:
            return _conv_storage(p)
        except MNNError:
            return "invalid"
    if isinstance(p, Blob):
        return _TYPE_NAMES.get(p.data_type) or DataType(p.data_type).name.removeprefix("DT_").lower()
    fields = vars(p) if isinstance(p, Table) else {}
    if len(fields.get("weight", ())):
        return str(np.asarray(fields["weight"]).dtype)
    for value in fields.values():
        array = value.float32s if isinstance(value, Blob) else value
        if isinstance(array, np.ndarray) and array.dtype == np.float32 and array.size:
            return "float32"
    return "none"


def _conv_storage(p: Convolution2D) -> str:
    quan = p.quan_parameter
    if not weight_count(p):
        return "none"
    if has_codes(p):
        return f"int{code_bits(p)}" + (" sparse" if quan is not None and quan.type == Encoding.SPARSE else "")
    if quan is not None and len(quan.index):
        return "float32 sparse"
    return "fp16" if quan is not None and len(quan.buffer) else "float32"
