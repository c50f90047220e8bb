"""Weights that stay in their file's encoding, and are decoded a few rows at a time as they are used."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..engines.native.code import calls
from ..engines.native.code.compiler import usable_threads
from ..engines.native.kernels import packed
from ..format import decode
from ..format.errors import MNNError
from ..format.schema import Convolution2D, ScaleStorageType
from ..format.schema.record import UInt8Array
from ..support.tracing import is_eager

_CPU_CHUNK, _DEVICE_CHUNK = 2**20, 2**25
"""The most weights that are decoded at once."""


class Encoding(NamedTuple):
    """How a row is stored. A weight is ``(code - zero) * scale + offset``, or with 16 bits a float."""

    columns: int
    bits: int
    block: int = 0
    """The codes that share a scale."""
    zero: int = 0
    offsets: bool = False
    """Whether an offset stands before each scale."""
    floats: torch.dtype = torch.float16
    """The type of the scales, or of 16-bit weights."""

    @property
    def code_bytes(self) -> int:
        return self.columns * self.bits // 8

    @property
    def scale_bytes(self) -> int:
        return self.block and self.columns // self.block * (1 + self.offsets) * self.floats.itemsize

    def __str__(self) -> str:
        if self.bits == 16:
            return str(self.floats).removeprefix("torch.")
        return f"int{self.bits} in blocks of {self.block}"


class PackedMatrix(nn.Module):
    """A matrix as bytes, which follow the model's device and ignore its dtype."""

    codes: Tensor
    scales: Tensor

    def __init__(self, encoding: Encoding, codes: UInt8Array, scales: UInt8Array) -> None:
        super().__init__()
        self.encoding, self.rows = encoding, len(codes) // encoding.code_bytes
        for name, data in ("codes", codes), ("scales", scales):
            data = np.require(data, requirements="W").reshape(self.rows, len(data) // self.rows)
            self.register_buffer(name, torch.from_numpy(data), persistent=False)

    def forward(self, rows: slice | Tensor = slice(None), dtype: torch.dtype = torch.float32) -> Tensor:
        """These rows as floats."""
        e, codes = self.encoding, self.codes[rows]
        if e.bits == 16:
            return codes.clone().view(e.floats).to(dtype)  # The file does not align its numbers.
        scales = self.scales[rows].clone().view(e.floats).float().unflatten(1, (-1, 1 + e.offsets))
        weights = _numbers(codes, e.bits).unflatten(1, (-1, e.block)).float().sub_(e.zero)
        weights.mul_(scales[..., -1:])
        return (weights.add_(scales[..., :1]) if e.offsets else weights).flatten(1).to(dtype)

    def chunks(self) -> Iterator[slice]:
        step = max((_CPU_CHUNK if self.codes.is_cpu else _DEVICE_CHUNK) // self.encoding.columns, 1)
        return (slice(start, start + step) for start in range(0, self.rows, step))

    def product(self, x: Tensor) -> Tensor:
        """``x @ self().T``. Its gradient decodes the weights again, so autograd keeps none of them."""
        if x.requires_grad and torch.is_grad_enabled():
            return _Product.apply(x, self, False)
        threads = usable_threads()
        if runs_natively(x) and (planned := self.plan(x.contiguous(), None, threads)):
            calls.run(calls.table_of(planned[:1]), threads)
            return planned[1]
        parts = [F.linear(x, self(rows, x.dtype)) for rows in self.chunks()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def plan(self, x: Tensor, bias: Tensor | None, threads: int) -> tuple[calls.Call, Tensor] | None:
        """The native call for a product and where it leaves that, if a kernel fits."""
        return packed.product(self.encoding, self.codes, self.scales, bias, x, threads)

    def transposed_product(self, y: Tensor) -> Tensor:
        """``y @ self()``."""
        if y.requires_grad and torch.is_grad_enabled():
            return _Product.apply(y, self, True)
        first, *rest = self.chunks()
        return sum(
            (y[..., rows] @ self(rows, y.dtype) for rows in rest), y[..., first] @ self(first, y.dtype)
        )

    def extra_repr(self) -> str:
        return f"{self.rows} x {self.encoding.columns}, {self.encoding}"


def runs_natively(x: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == torch.float32 and is_eager(x) and not torch.is_autocast_enabled("cpu")
    return plain and calls.is_available()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: PackedMatrix, transposed: bool) -> Tensor:
        ctx.matrix, ctx.transposed, ctx.dtype = matrix, transposed, x.dtype
        return matrix.transposed_product(x) if transposed else matrix.product(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        apply = ctx.matrix.product if ctx.transposed else ctx.matrix.transposed_product
        return apply(grad).to(ctx.dtype), None, None


def _numbers(codes: Tensor, bits: int) -> Tensor:
    """The numbers in rows of bytes, most significant bit first."""
    if bits == 8:
        return codes
    mask = codes.new_full((), (1 << bits) - 1)
    if 8 % bits == 0:
        return torch.stack([(codes >> shift) & mask for shift in range(8 - bits, -1, -bits)], -1).flatten(1)
    start = torch.arange(0, codes.shape[1] * 8, bits, device=codes.device)
    pairs = codes.int() * 256 + F.pad(codes[:, 1:], (0, 1))
    return (pairs[:, start // 8] >> (16 - bits - start % 8)) & mask


def layer_matrix(p: Convolution2D, rows: int, columns: int) -> PackedMatrix | None:
    """The weights of a linear layer, unless they are in an encoding that MNN's exporter does not write."""
    quan = p.quan_parameter
    if quan is None or not len(quan.buffer):
        return None
    if (count := decode.weight_count(p)) != rows * columns:
        raise MNNError(f"expected {rows * columns:,} weights, but the layer stores {count:,}")
    if quan.type == decode.Encoding.HALF:
        return PackedMatrix(Encoding(columns, 16), quan.buffer.view(np.uint8), np.empty(0, np.uint8))
    if decode.scale_factor(quan) != 1 or not (stream := decode.packed_stream(quan)):
        return None
    codes, bits, lowest = stream
    half, offsets = quan.scale_storage == ScaleStorageType.FP16, decode.is_asymmetric(quan)
    scales = quan.alpha_fp16 if half else quan.alpha
    blocks, extra = divmod(len(scales), rows * (1 + offsets))
    if extra or not blocks or columns % blocks or columns * bits % 8:
        return None
    zero = (decode.lowest_code(quan) if offsets else 0) - lowest
    encoding = Encoding(columns, bits, columns // blocks, zero, offsets, torch.half if half else torch.float)
    return PackedMatrix(encoding, codes, scales.view(np.uint8))
