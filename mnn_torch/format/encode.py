"""Convolution weights into the encodings that :mod:`.decode` reads."""

import struct
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from . import bits as bitstream
from .decode import (
    Codes,
    Encoding,
    conv_codes,
    conv_weight,
    has_codes,
    is_asymmetric,
    lowest_code,
    scale_factor,
    sparse_background,
    stored_scales,
)
from .errors import MNNError
from .scales import searched
from .schema import Convolution2D, Convolution2DCommon, IDSTQuan, ScaleStorageType
from .schema.record import FloatArray, Int8Array

_BITS: dict[str | int, int] = {key: n for n in range(2, 9) for key in (n, f"int{n}")}
_NOTHING = np.empty(0, np.float32)
_HALF_MAX = 65504


def encode_conv(
    p: Convolution2D,
    weight: ArrayLike,
    storage: str | int,
    *,
    symmetric: bool = False,
    block: int | None = None,
    half_scales: bool = False,
    search: bool = False,
) -> Convolution2D:
    """A copy of ``p`` that holds ``weight`` as "float32", "fp16", or "int2" to "int8" (also 2 to 8).

    ``weight`` is in file order, which for a deconvolution is (in, out/group, kH, kW). Integers get a
    scale for each of ``output_count`` equal runs of it, as from MNN's converter: a filter of a
    convolution. With ``block`` they get one per ``block`` input channels, where it divides those.
    Each weight lands within half a step, unless ``search`` looks for the integers, scales and offsets that
    should change the layer's outputs least. That needs offsets and float32 scales, and is not done
    for 8 bits, where it would gain little and spoil a regular filter's zeros and symmetry.
    """
    if storage not in ("float32", "fp16", *_BITS):
        raise ValueError(f"storage must be 'float32', 'fp16' or 'int2' to 'int8', got {storage!r}")
    if block is not None and block < 1:
        raise ValueError(f"block must be positive, got {block}")
    if search and (symmetric or half_scales):
        raise ValueError("search cannot be combined with symmetric or half_scales")
    old, values, p = p.quan_parameter, np.asarray(weight, np.float32).reshape(-1), _without_weights(p)
    if storage == "float32":
        return replace(p, weight=values)
    if storage == "fp16":
        return replace(p, quan_parameter=IDSTQuan(type=Encoding.HALF, buffer=to_half(values).view(np.int8)))
    filters, bits = (p.common or Convolution2DCommon()).output_count, _BITS[storage]
    if filters < 1 or not values.size or values.size % filters:
        raise MNNError(f"{values.size:,} weights do not fit {filters} output channels")
    groups = filters * scales_per_filter(p, values.size // filters, block)
    if search and bits < 8:
        _check_finite(values)
        kernel = (p.common.kernel_y, p.common.kernel_x) if p.common else (1, 1)
        codes = searched(values.reshape(groups, -1), bits, kernel)
        _check_finite(codes.scale, codes.offset)
        return encode_codes(replace(p, quan_parameter=old), codes)
    quan = _header(old, bits, 0 if symmetric else groups)
    quan.scale_storage = ScaleStorageType.FP16 if half_scales else ScaleStorageType.FP32
    return replace(p, quan_parameter=_with_codes(*_quantize(quan, values.reshape(groups, -1), bits), bits))


def encode_codes(p: Convolution2D, codes: Codes) -> Convolution2D:
    """A copy of ``p`` that holds these very integers. Symmetric ones are sparse if that is smaller."""
    quan = _header(p.quan_parameter, codes.bits, codes.scale.size if codes.asymmetric else 0)
    if codes.asymmetric:
        lowest = codes.offset + lowest_code(quan) * codes.scale
        quan = _with_scales(quan, np.stack([lowest, codes.scale], axis=1).reshape(-1))
    else:
        quan = replace(_with_scales(quan, codes.scale), type=Encoding.SPARSE)
    quan = _with_codes(quan, codes.q.reshape(codes.scale.size, -1), codes.bits)
    return replace(_without_weights(p), quan_parameter=quan)


def scales_per_filter(p: Convolution2D, length: int, block: int | None) -> int:
    """For filters of ``length`` weights: one for each ``block`` channels if it divides those, else 1."""
    common = p.common or Convolution2DCommon()
    run = (block or 0) * common.kernel_x * common.kernel_y
    return length // run if run > 0 and length % run == 0 else 1


def reencode_conv(p: Convolution2D, weight: ArrayLike) -> Convolution2D:
    """A copy of ``p`` that holds ``weight`` the way it held its own: same bits, groups and symmetry.

    Unchanged weights give ``p`` itself. The hint for MNN's sparse kernels counts the zeros, so it is
    dropped when they move. Sparse floats need that hint and turn dense with it; sparse integers turn
    dense when that is smaller.
    """
    values = np.asarray(weight, np.float32).reshape(-1)
    before, quan = conv_weight(p, values.size), p.quan_parameter
    if np.array_equal(before, values, equal_nan=True):
        return p
    if has_codes(p):
        new = _requantize(p, values)
    elif quan is not None and len(quan.index) and np.array_equal(before == 0, values == 0):
        new = replace(p, quan_parameter=_with_scales(quan, values[quan.index]))
    else:
        new = encode_conv(p, values, "fp16" if quan is not None and quan.type == Encoding.HALF else "float32")
    same_zeros = p.sparse_parameter is not None and np.array_equal(_zeros(p), _zeros(new))
    return replace(new, sparse_parameter=p.sparse_parameter if same_zeros else None)


def with_symmetric_codes(quan: IDSTQuan, q: Int8Array, scale: FloatArray, bits: int) -> IDSTQuan:
    """A copy of ``quan`` that holds exactly these integers, a row for each scale."""
    fields = {"alpha_fp16": np.empty(0, np.uint16), "scale_storage": ScaleStorageType.FP32, "read_type": 0}
    quan = replace(quan, alpha=np.asarray(scale, np.float32), quant_scale=1.0, **fields)  # type: ignore[arg-type]
    return _with_codes(quan, q, bits) if len(quan.buffer) else quan


def to_half(values: ArrayLike) -> np.ndarray:
    """Flat float16, saturating where a plain cast would give infinity, as MNN's converter does."""
    return np.clip(values, -_HALF_MAX, _HALF_MAX).astype("<f2").reshape(-1)


def _without_weights(p: Convolution2D) -> Convolution2D:
    scaled_input = p.quan_parameter is not None and p.quan_parameter.has_scale_int
    if scaled_input or (p.symmetric_quan is not None and len(p.symmetric_quan.weight)):
        raise MNNError("the layer computes in int8, so its weights cannot change storage")
    return replace(p, weight=_NOTHING, quan_parameter=None, sparse_parameter=None, external=())


def _header(old: IDSTQuan | None, bits: int, offsets: int) -> IDSTQuan:
    """The fields for packed integers with so many offsets, before their scales and codes."""
    old = old or IDSTQuan()
    return IDSTQuan(
        type=Encoding.PACKED,
        quant_scale=1.0,
        scale_in=old.scale_in,
        scale_out=old.scale_out,
        a_max_or_bits=bits,
        a_min=-(1 << (bits - 1)) if offsets else 0,
        read_type=offsets,
    )


def _zeros(p: Convolution2D) -> np.ndarray:
    return np.asarray((conv_codes(p).q if has_codes(p) else conv_weight(p)) == 0)


def _requantize(p: Convolution2D, values: FloatArray) -> Convolution2D:
    codes, quan, fixed = conv_codes(p), p.quan_parameter, p.symmetric_quan
    rows = values.reshape(codes.scale.size, -1)
    # Kernels for 7 bits and fewer add pairs of products in 16 bits, so their range must be kept.
    bits = min(codes.bits, fixed.nbits) if fixed is not None and fixed.nbits > 1 else codes.bits
    top = (1 << (bits - 1)) - 1
    low, high = min(-top, int(codes.q.min())), max(top, int(codes.q.max()))
    on_old_grid = _round(rows, codes.scale, codes.offset, low, high)
    if quan is None or not len(quan.buffer):
        assert fixed is not None
        # The int32 bias is in units of this scale, so it stays.
        return replace(p, symmetric_quan=replace(fixed, weight=on_old_grid.reshape(-1)))
    fresh, q = _quantize(quan, rows, bits)
    # Groups that still lie on their grid keep it: in a full int8 network, the last bit of a scale
    # flips roundings, and those cascade.
    with np.errstate(all="ignore"):
        error = replace(codes, q=on_old_grid).dequantize().reshape(rows.shape) - rows
        kept = (np.abs(error).max(axis=1) < np.abs(codes.scale) / 100)[:, None]
    old, new = (stored_scales(x).reshape(len(rows), -1) for x in (quan, fresh))
    fresh = _with_scales(fresh, np.where(kept, old, new).reshape(-1))
    return replace(p, quan_parameter=_with_codes(fresh, np.where(kept, on_old_grid, q), codes.bits))


@np.errstate(all="ignore")  # What overflows is refused when it is rounded.
def _quantize(quan: IDSTQuan, rows: FloatArray, bits: int) -> tuple[IDSTQuan, Int8Array]:
    """Give ``quan`` a scale for each row, under the conventions that its fields declare, and round."""
    if not scale_factor(quan):
        quan = replace(quan, quant_scale=1.0)
    rows = rows / np.float32(scale_factor(quan))
    top = (1 << (bits - 1)) - 1
    if is_asymmetric(quan):
        low = rows.min(axis=1)
        scale = rows.max(axis=1) / (2 * top + 1) - low / (2 * top + 1)
        anchor = low + (lowest_code(quan) + top + 1) * scale
        quan = _with_scales(quan, np.stack([anchor, scale], axis=1).reshape(-1))
        # Round against the scales as stored, which may be float16.
        anchor, scale = stored_scales(quan).reshape(-1, 2).T
        q = _round(rows, scale, anchor - lowest_code(quan) * scale, -top - 1, top)
    else:
        quan = _with_scales(quan, np.abs(rows).max(axis=1) / top)
        q = _round(rows, stored_scales(quan), np.zeros(len(rows), np.float32), -top, top)
    return quan, q


def _with_codes(quan: IDSTQuan, q: Int8Array, bits: int) -> IDSTQuan:
    if quan.type == Encoding.RAW:
        return replace(quan, buffer=q.reshape(-1))
    wide = max(q.shape) > 0xFFFF
    kind, body = Encoding.PACKED, _coded(q.reshape(-1), bits)
    if quan.type == Encoding.SPARSE and len(sparse := _sparse(q, stored_scales(quan), bits)) < len(body):
        kind, body = Encoding.SPARSE, sparse
    header = struct.pack("<B2I" if wide else "<B2H", 2, *q.shape)
    return replace(quan, type=kind, shape_int32=wide, buffer=np.frombuffer(header + body, np.int8))


def _with_scales(quan: IDSTQuan, alpha: FloatArray) -> IDSTQuan:
    if quan.scale_storage == ScaleStorageType.FP16:
        return replace(quan, alpha_fp16=to_half(alpha).view(np.uint16))
    return replace(quan, alpha=alpha.astype(np.float32))


def _check_finite(*arrays: FloatArray) -> None:
    if not all(np.isfinite(x).all() for x in arrays):
        raise MNNError("cannot quantise: the weights or their scales are NaN or infinite")


def _round(rows: FloatArray, scale: FloatArray, offset: FloatArray, low: int, high: int) -> Int8Array:
    _check_finite(rows, scale, offset)
    with np.errstate(all="ignore"):
        steps = np.where(scale[:, None] == 0, 0, (rows - offset[:, None]) / scale[:, None])
    return np.clip(np.rint(steps), low, high).astype(np.int8)


def _coded(q: Int8Array, bits: int) -> bytes:
    """The table and the codes. MNN's low-memory kernels want the table to list every value."""
    half = 1 << (bits - 1)
    table = np.arange(-half, half).astype(np.int8)
    return (
        bytes([table.size % 256]) + table.tobytes() + bitstream.pack(q.view(np.uint8) + np.uint8(half), bits)
    )


def _sparse(q: Int8Array, alpha: FloatArray, bits: int) -> bytes:
    kept = q != sparse_background(alpha, len(q), bits)[:, None]
    kept[0, 0] = True  # MNN cannot read a stream with no entries.
    positions = np.flatnonzero(kept)[1:]
    gaps = np.diff(positions, prepend=0)
    # A gap longer than the largest step takes extra entries; pick the width that is smallest overall.
    width = min(range(2, 9), key=lambda w: (w + bits) * int((-(-gaps // ((1 << w) - 1))).sum()))
    longest = (1 << width) - 1
    entries = -(-gaps // longest)
    steps = np.full(1 + entries.sum(), longest, np.uint8)
    steps[0], steps[np.cumsum(entries)] = 0, gaps - (entries - 1) * longest
    values = q.reshape(-1)[np.cumsum(steps, dtype=np.int64)]
    return struct.pack("<IB", steps.size, width) + bitstream.pack(steps, width) + _coded(values, bits)
