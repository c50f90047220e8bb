"""One parameter into its field of a record, in the storage that was asked for."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..format.encode import encode_codes
from ..format.schema import Blob, Convolution2D, DataType, Op, OpType
from ..format.weights import (
    blob_array,
    conv_weight,
    encode_conv,
    make_blob,
    reencode_blob,
    reencode_conv,
    weight_count,
)
from ..format.weights import storage as stored_as
from .solver import Scheme, round_weights
from .storage import Storage
from .values import changed_values, fits_fp16

_GRIDS = 8


def store(
    op: Op,
    path: str,
    tensor: Tensor,
    storage: Storage,
    casts: Sequence[torch.dtype] = (),
    moment: Tensor | None = None,
) -> Op:
    """A copy of ``op`` with ``tensor`` in the field at ``path``. It shares every other array.

    ``moment`` is the mean of x xᵀ over the inputs of a pointwise layer, to guide its rounding to few bits.
    """
    op = holder = copy.copy(op)
    *parents, field = f"main.{path}".rstrip(".").split(".")
    for parent in parents:
        setattr(holder, parent, copy.copy(getattr(holder, parent)))
        holder = getattr(holder, parent)
    old = getattr(holder, field)
    if isinstance(holder, Convolution2D) and field == "weight":
        op.main = _convolution(op.type, holder, tensor, storage, casts, moment)
    elif isinstance(old, Blob):
        setattr(holder, field, _blob(old, tensor, storage if op.type == OpType.Const else None, casts))
    elif (values := changed_values(old, tensor, casts)) is not None:
        setattr(holder, field, values)
    return op


def _convolution(
    kind: OpType,
    p: Convolution2D,
    tensor: Tensor,
    storage: Storage,
    casts: Sequence[torch.dtype],
    moment: Tensor | None,
) -> Convolution2D:
    same_size = weight_count(p) == tensor.numel()
    values = conv_weight(p) if same_size else np.empty(0)
    # Such a layer rounds its input too, so it computes in int8 and stays so. Other op types ignore the flag.
    in_int8 = kind == OpType.Convolution and p.quan_parameter is not None and p.quan_parameter.has_scale_int
    keeps = same_size and (in_int8 or storage in (None, "original"))
    if (changed := changed_values(values, tensor, casts)) is not None:
        values = changed
    elif keeps:
        return p
    if keeps:
        kept = reencode_conv(p, values)
        if in_int8 or storage or np.array_equal(conv_weight(kept), values):
            return kept
    own = stored_as(Op(main=p)).removesuffix(" sparse") if p.quan_parameter else "float32"
    if storage == "fp16" and not fits_fp16(values):
        storage = "float32"
    plain = p if in_int8 else replace(p, quan_parameter=None)
    if moment is not None and isinstance(storage, int) and not in_int8:
        ideal = torch.tensor(values, dtype=torch.float32, device="cpu").view(1, -1, len(moment)).mT
        scheme, finest = Scheme(storage, False), (ideal.abs().amax(1) * 2**-20).clamp(min=1e-30)
        rounded, errors = round_weights(ideal, [moment.double()[None]], scheme, finest, _GRIDS)
        if errors.isfinite().all():
            return encode_codes(plain, rounded.stored(scheme))
    return encode_conv(plain, values, own if storage == "original" else storage or "float32", search=True)


def _blob(old: Blob, tensor: Tensor, storage: Storage, casts: Sequence[torch.dtype]) -> Blob:
    omitted = old.data_type == DataType.DT_FLOAT and not len(old.float32s)
    before = np.empty(0) if omitted else blob_array(old)
    changed = changed_values(before, tensor, casts)
    values = (before if changed is None else changed).reshape(old.dims)
    if storage == "fp16" and values.size > 1 and fits_fp16(values):
        return make_blob(values.astype(np.float16), old.data_format)
    if omitted:
        return replace(old, float32s=make_blob(values, old.data_format).float32s)
    if storage == "float32":
        return make_blob(values, old.data_format)
    kept = old if changed is None else reencode_blob(old, values)
    exact = kept is old or np.array_equal(blob_array(kept), values)
    return kept if exact or storage else make_blob(values, old.data_format)
