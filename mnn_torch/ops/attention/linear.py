"""Token mixers whose memory has a fixed size: the gated delta rule, and a gated short convolution.

Both take (N, channels, length). See ``source/backend/cpu/CPULinearAttention.cpp``.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...support.tracing import is_static, known
from ..reduction import widen
from ..state import Stateful

_CHUNK = 64
_LONGEST = 2**16
"""No free length is longer in practice: one head's matrix of decays would take 17 GB."""


class ShortConv(Stateful):
    """``c * conv(b * x)`` for channels that hold b, c and x in turn, as (N, length, 1, channels / 3)."""

    def forward(self, bcx: Tensor, weight: Tensor) -> Tensor:
        b, c, x = widen(bcx).unflatten(1, (3, -1)).unbind(1)
        y, tail = _causal_conv(b * x, weight, self.state[0] if self.state else None)
        self.remember(tail)
        return (c * y).mT[:, :, None].to(bcx.dtype)


class GatedDeltaRule(Stateful):
    """Gated DeltaNet's mixer, for channels that hold queries, keys and values in turn.

    ``gate`` is the logarithm of the memory's decay and ``beta`` the strength of each write, both
    (N, length, value heads). The result is (N, length, value heads, value size).
    """

    def __init__(self, key_heads: int, value_heads: int, key_size: int, value_size: int, unit: bool) -> None:
        super().__init__()
        self.key_heads, self.value_heads = key_heads, value_heads
        self.key_size, self.value_size, self.unit = key_size, value_size, unit

    def forward(self, qkv: Tensor, gate: Tensor, beta: Tensor, weight: Tensor) -> Tensor:
        (batch, _, length), heads = qkv.shape, self.value_heads
        mixed, tail = _causal_conv(widen(qkv), weight, self.state[0] if self.state else None)
        width = self.key_heads * self.key_size
        qk, v = F.silu(mixed).split([2 * width, heads * self.value_size], 1)
        qk = qk.unflatten(1, (2, self.key_heads, 1, self.key_size)).mT
        if self.unit:
            qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        q, k = qk.expand(-1, -1, -1, heads // self.key_heads, -1, -1).flatten(2, 3).unbind(1)
        gate, beta = (widen(x).reshape(batch, length, heads, 1).transpose(1, 2) for x in (gate, beta))
        tensors = (q * self.key_size**-0.5, k, v.unflatten(1, (heads, self.value_size)).mT, gate, beta)

        memory = self.state[1] if self.state else q.new_zeros(batch, heads, self.key_size, self.value_size)
        # A traced length cannot be cut into chunks, and a tensor without data need not be.
        chunk = _CHUNK if is_static(length) and not qkv.is_meta else None
        outputs = []
        for part in zip(*(x.split(chunk, 2) if chunk else [x] for x in tensors), strict=True):
            output, memory = _delta_rule(memory, *part)
            outputs.append(output)
        self.remember(tail, memory)
        return torch.cat(outputs, 2).transpose(1, 2).to(qkv.dtype)

    def extra_repr(self) -> str:
        return f"{self.key_heads}, {self.value_heads}, {self.key_size}, {self.value_size}, unit={self.unit}"


def _causal_conv(x: Tensor, weight: Tensor, before: Tensor | None) -> tuple[Tensor, Tensor]:
    """A depthwise convolution over the past, and the inputs that the next call will need."""
    taps = weight.shape[2]
    padded = F.pad(x, (taps - 1, 0)) if before is None else torch.cat([before, x], 2)
    y = F.conv1d(padded, widen(weight).reshape(-1, 1, taps), groups=x.shape[1])
    return y, padded[..., x.shape[2] :]


def _delta_rule(
    memory: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Several steps at once of: decay the memory, write ``beta * (v - k @ memory)`` at k, and read at q."""
    since_start = gate.cumsum(2).exp()
    # between[t, s] is the decay from step s to step t, summed directly: a difference of sums loses digits.
    between = gate.expand(-1, -1, -1, gate.shape[2]).tril(-1).cumsum(2).exp().tril()
    writes = beta * (v - since_start * (k @ memory))
    if not known(gate.shape[2] == 1):
        earlier = (beta * between * (k @ k.mT)).tril(-1)
        writes = _solve(earlier, writes)
    output = since_start * (q @ memory) + (between * (q @ k.mT)) @ writes
    return output, since_start[:, :, -1:] * memory + (k.mT * between[:, :, -1:]) @ writes


def _solve(lower: Tensor, b: Tensor) -> Tensor:
    """``inverse(I + lower) @ b`` for a strictly lower triangle."""
    if not torch.onnx.is_in_onnx_export():
        return torch.linalg.solve_triangular(lower, b, upper=False, unitriangular=True)
    # ONNX has no solver. Each step joins the inverses of neighbouring diagonal blocks.
    length = lower.shape[-1]
    block = torch.arange(length, device=b.device)
    joined = block[:, None] == block
    inverse = joined.to(b.dtype)
    for _ in range(((length if is_static(length) else _LONGEST) - 1).bit_length()):
        block = block // 2
        before, joined = joined, block[:, None] == block
        inverse = inverse - inverse @ torch.where(joined & ~before, lower, 0) @ inverse
    return inverse @ b
