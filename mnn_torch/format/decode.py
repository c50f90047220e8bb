"""Convolution weights out of each of their encodings. MNN's are in ``source/core/ConvolutionCommon.cpp``."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from . import bits, limits
from .errors import MNNError
from .schema import Convolution2D, IDSTQuan, ScaleStorageType
from .schema.record import FloatArray, Int8Array, UInt8Array


class Encoding(IntEnum):
    """The values of ``IDSTQuan.type``."""

    PACKED, SPARSE, HALF, RAW = range(1, 5)


@dataclass(frozen=True, eq=False)
class Codes:
    """Quantised weights: group ``g`` of ``q``, split evenly, stands for ``q * scale[g] + offset[g]``."""

    q: Int8Array
    scale: FloatArray
    offset: FloatArray
    bits: int
    asymmetric: bool

    def dequantize(self) -> FloatArray:
        weight = self.q.astype(np.float32).reshape(self.scale.size, -1)
        with np.errstate(all="ignore"):
            weight *= self.scale[:, None]
            if self.asymmetric:
                weight += self.offset[:, None]
        return weight.reshape(-1)


def conv_weight(p: Convolution2D, count: int | None = None) -> FloatArray:
    """The weights as flat float32 in file order; empty when the layer stores none.

    The order is (out, in/group, kH, kW), or (in, out/group, kH, kW) for a deconvolution. ``count`` is
    the number that the caller expects. Plain float32 weights come back as a view of the file.
    """
    quan = p.quan_parameter
    if has_codes(p):
        return conv_codes(p, count).dequantize()
    stored = weight_count(p)
    if stored:
        _check_count(p, stored, count)
    if quan is not None and len(quan.index):
        return _scatter(quan)
    if quan is not None and len(quan.buffer):
        return _bytes(quan)[: 2 * stored].view("<f2").astype(np.float32)
    if quan is not None and quan.weight_size and not len(p.weight):
        check_sparsity(quan.weight_size, 0)
        return np.zeros(quan.weight_size, np.float32)
    return np.asarray(p.weight, np.float32).reshape(-1)


def conv_codes(p: Convolution2D, count: int | None = None) -> Codes:
    """The integers behind quantised weights, in the order of :func:`conv_weight`.

    A layer that keeps them in ``symmetric_quan`` has no weight scale of its own. Its ``scale`` is then
    the one from accumulator to output, and 1 when that is absent too.
    """
    if not has_codes(p):
        raise MNNError("the layer's weights are not stored as integers")
    _check_count(p, weight_count(p), count)
    quan, old = p.quan_parameter, p.symmetric_quan
    if quan is not None and len(quan.buffer):
        q, (scale, offset), asymmetric = _integers(quan), _affine(quan), is_asymmetric(quan)
    else:
        assert old is not None
        q, asymmetric = np.asarray(old.weight, np.int8).reshape(-1), False
        own = old.scale if len(old.scale) or quan is None else stored_scales(quan)
        scale = np.asarray(own if len(own) else [1], np.float32)
        offset = np.zeros_like(scale)
    if not scale.size or not q.size or q.size % scale.size:
        raise MNNError(f"{q.size:,} weights do not split evenly among {scale.size:,} scales")
    return Codes(q, scale, offset, code_bits(p), asymmetric)


def has_codes(p: Convolution2D) -> bool:
    """Whether the weights are stored as integers."""
    quan = p.quan_parameter
    if quan is not None and (len(quan.index) or len(quan.buffer)):
        return not len(quan.index) and quan.type != Encoding.HALF
    return not len(p.weight) and p.symmetric_quan is not None and len(p.symmetric_quan.weight) > 0


def weight_count(p: Convolution2D) -> int:
    """How many weights the layer holds, without decoding them."""
    quan = p.quan_parameter
    if quan is not None and len(quan.index):
        return quan.weight_size
    if quan is not None and len(quan.buffer):
        if quan.type == Encoding.HALF:
            return len(quan.buffer) // 2
        return len(quan.buffer) if quan.type == Encoding.RAW else _parse(quan).size
    if has_codes(p):
        assert p.symmetric_quan is not None
        return int(np.size(p.symmetric_quan.weight))
    return int(np.size(p.weight)) or (quan.weight_size if quan is not None else 0)


def code_bits(p: Convolution2D) -> int:
    """The bits that the range of the integers takes. Old files list only the values in use."""
    quan = p.quan_parameter
    if quan is None or not len(quan.buffer) or quan.type == Encoding.RAW:
        return 8
    table = _parse(quan).table
    lowest = min(int(table[0]), max(lowest_code(quan), -128) if is_asymmetric(quan) else 0)
    return max(2, max(-lowest - 1, int(table[-1])).bit_length() + 1)


def is_asymmetric(quan: IDSTQuan) -> bool:
    return quan.read_type != 0 or _is_first_raw_form(quan)


def lowest_code(quan: IDSTQuan) -> int:
    """The code that the first number of an asymmetric (min, scale) pair stands for."""
    return min(quan.a_min or -128, 0)


def scale_factor(quan: IDSTQuan) -> float:
    """What every scale is multiplied by. With ``has_scale_int`` the field scales the input instead."""
    return 1.0 if quan.has_scale_int or _is_first_raw_form(quan) else quan.quant_scale


def stored_scales(quan: IDSTQuan) -> FloatArray:
    if quan.scale_storage == ScaleStorageType.FP16:
        return np.asarray(quan.alpha_fp16, np.uint16).view(np.float16).astype(np.float32)
    return np.asarray(quan.alpha, np.float32)


def sparse_background(alpha: FloatArray, rows: int, width: int) -> Int8Array:
    """For each row, the code at the positions that a sparse stream of ``width``-bit codes skips."""
    if alpha.size != 2 * rows:
        return np.zeros(1, np.int8)
    low, scale = alpha[0::2], alpha[1::2]
    with np.errstate(all="ignore"):
        steps = np.where(scale > 1e-6, -low / scale, 0).astype(np.float64)
        rounded = np.trunc(steps + np.copysign(0.5, steps)).astype(np.int64)
    return (rounded - (1 << (width - 1))).astype(np.int8)


class _Stream(NamedTuple):
    """The still packed sections of a PACKED or SPARSE buffer."""

    rows: int
    size: int
    stored: int
    step_width: int
    steps: UInt8Array
    table: Int8Array
    width: int
    codes: UInt8Array


def packed_stream(quan: IDSTQuan) -> tuple[UInt8Array, int, int] | None:
    """A view of the codes, their width, and the value of code 0, if code c means that plus c."""
    if quan.type != Encoding.PACKED or len(quan.index) or not len(quan.buffer):
        return None
    stream = _parse(quan)
    values = stream.table.tolist()
    if values != list(range(values[0], values[0] + (1 << stream.width))):
        return None
    return stream.codes, stream.width, values[0]


def _parse(quan: IDSTQuan) -> _Stream:
    if quan.type not in (Encoding.PACKED, Encoding.SPARSE):
        raise MNNError(f"unknown weight encoding {quan.type}")
    rest = _bytes(quan)

    def take(size: int) -> UInt8Array:
        nonlocal rest
        if size > rest.size:
            raise MNNError(f"the quantised weights are cut short: {size:,} bytes needed, {rest.size:,} left")
        section, rest = rest[:size], rest[size:]
        return section

    rank = int(take(1)[0])
    if not 1 <= rank <= 4:
        raise MNNError(f"the quantised weights have rank {rank}, expected 1 to 4")
    dim = np.dtype("<u4" if quan.shape_int32 else "<u2")
    dims = take(rank * dim.itemsize).view(dim).tolist()
    stored = size = math.prod(dims)
    step_width = 0
    if quan.type == Encoding.SPARSE:
        check_sparsity(size, len(quan.buffer))
        stored, step_width = int(take(4).view("<u4")[0]), int(take(1)[0])
        if step_width > 8:
            raise MNNError(f"the sparse weights have steps of {step_width} bits, expected at most 8")
    steps = take(bits.packed_size(stored, step_width))
    table = np.sort(take(int(take(1)[0]) or 256).view(np.int8))
    width = max(1, (table.size - 1).bit_length())
    return _Stream(
        dims[0], size, stored, step_width, steps, table, width, take(bits.packed_size(stored, width))
    )


def _integers(quan: IDSTQuan) -> Int8Array:
    if quan.type == Encoding.RAW:
        return _bytes(quan).view(np.int8)
    stream = _parse(quan)
    table = np.unique(stream.table) if quan.type == Encoding.SPARSE else stream.table
    codes = bits.unpack(stream.codes, stream.stored, stream.width)
    if codes.size and int(codes.max()) >= table.size:
        raise MNNError(f"weight code {codes.max()} is outside its table of {table.size} values")
    # Indexing with an array would first widen every code to 64 bits.
    values = np.frombuffer(codes.tobytes().translate(table.tobytes().ljust(256)), np.int8)
    if quan.type == Encoding.PACKED:
        return values
    positions = np.cumsum(bits.unpack(stream.steps, stream.stored, stream.step_width), dtype=np.int64)
    if not stream.size or (positions.size and positions[-1] >= stream.size):
        raise MNNError(f"a sparse weight lies outside the layer's {stream.size:,} weights")
    background = sparse_background(stored_scales(quan), stream.rows, stream.width)
    q = np.repeat(background, stream.size // background.size)
    q[positions] = values
    return q


def _affine(quan: IDSTQuan) -> tuple[FloatArray, FloatArray]:
    alpha, factor = stored_scales(quan), np.float32(scale_factor(quan))
    with np.errstate(all="ignore"):
        if not is_asymmetric(quan):
            return alpha * factor, np.zeros_like(alpha)
        if alpha.size % 2:
            raise MNNError(f"asymmetric weights need (min, scale) pairs, got {alpha.size:,} numbers")
        low, scale = alpha[0::2], alpha[1::2]
        return scale * factor, (low - np.float32(lowest_code(quan)) * scale) * factor


def _scatter(quan: IDSTQuan) -> FloatArray:
    index, values = np.asarray(quan.index, np.uint32), stored_scales(quan)
    if index.size != values.size:
        raise MNNError(f"the sparse weights have {index.size:,} positions but {values.size:,} values")
    if int(index.max()) >= quan.weight_size:
        raise MNNError(f"a sparse weight lies outside the layer's {quan.weight_size:,} weights")
    check_sparsity(quan.weight_size, index.nbytes + values.nbytes)
    weight = np.zeros(quan.weight_size, np.float32)
    weight[index] = values
    return weight


def _bytes(quan: IDSTQuan) -> UInt8Array:
    return np.ascontiguousarray(quan.buffer, np.int8).view(np.uint8)


def _is_first_raw_form(quan: IDSTQuan) -> bool:
    return quan.type == Encoding.RAW and quan.a_min == 0 and abs(quan.quant_scale) < 1e-6


def _check_count(p: Convolution2D, stored: int, expected: int | None) -> None:
    if expected is not None and stored != expected:
        raise MNNError(f"expected {expected:,} weights, but the layer stores {stored:,}")
    if (c := p.common) is not None and (unit := c.output_count * c.kernel_x * c.kernel_y) and stored % unit:
        raise MNNError(f"{stored:,} weights do not fit {c.output_count} filters of {c.kernel_y}x{c.kernel_x}")


def check_sparsity(weights: int, stored_bytes: int) -> None:
    if weights > limits.MAX_SPARSITY * stored_bytes + limits.SPARSITY_SLACK:
        raise MNNError(
            f"{weights:,} sparse weights in {stored_bytes:,} bytes are past the limit "
            f"of {limits.MAX_SPARSITY} per byte"
        )
