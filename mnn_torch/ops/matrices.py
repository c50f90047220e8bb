"""Products, bands, diagonals and factorisations of the matrices on a tensor's last two axes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support import devices
from .reduction import widen

_SWEEPS = 5


def band_part(x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Keep ``lower`` diagonals below the main one and ``upper`` above it. A negative count keeps them all."""
    lower, upper, diagonal = lower.reshape(()), upper.reshape(()), _diagonals(x)
    return torch.where(((lower < 0) | (-diagonal <= lower)) & ((upper < 0) | (diagonal <= upper)), x, 0)


def eye_like(x: Tensor, offset: Tensor | int = 0) -> Tensor:
    """Ones on the diagonal that lies ``offset`` above the main one, in the shape and dtype of ``x``."""
    return (_diagonals(x) == offset).to(x.dtype).expand(x.shape)


def determinant(x: Tensor) -> Tensor:
    return (torch.linalg.det if _has_lapack(x) else determinant_by_elimination)(widen(x)).to(x.dtype)


def determinant_by_elimination(x: Tensor) -> Tensor:
    """Gaussian elimination with row pivots, in ops that every device has."""
    result = x.new_ones(x.shape[:-2])
    for size in range(x.shape[-1], 0, -1):
        pivot = x[..., :1].abs().argmax(-2, keepdim=True)
        top = x.take_along_dim(pivot, -2)
        rest = torch.where(torch.arange(size, device=x.device)[:, None] == pivot, x[..., :1, :], x)[
            ..., 1:, :
        ]
        lead = top[..., :1]
        result = result * torch.where(pivot == 0, lead, -lead)[..., 0, 0]
        x = rest[..., 1:] - rest[..., :1] / torch.where(lead == 0, 1, lead) * top[..., 1:]
    return result


def svd(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``w, u, vt`` with ``x == u * w @ vt``. There is a singular value per column, largest first."""
    rows, columns = x.shape
    matrix = widen(x)
    if rows >= columns:
        u, w, vt = _tall_svd(matrix)
        return w.to(x.dtype), u.to(x.dtype), vt.to(x.dtype)
    # The singular values past the rows are all 0, and equal ones have no gradient. So their vectors are
    # found apart, and move only as far as they must to stay orthogonal to the others.
    v, w, ut = _tall_svd(matrix.T)
    rest = _tall_svd(F.pad(v.detach().T, (0, 0, 0, columns - rows)))[2][rows:]
    overlap = rest @ v
    vt = torch.cat([v.T, rest - (overlap - overlap.detach()) @ v.T])
    extra = (0, columns - rows)
    return F.pad(w, extra).to(x.dtype), F.pad(ut.T, extra).to(x.dtype), vt.to(x.dtype)


def _tall_svd(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return torch.linalg.svd(x, full_matrices=False) if _has_lapack(x) else svd_by_rotations(x)


def svd_by_rotations(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``u, w, vt`` of a square or tall matrix by Jacobi's one-sided method, in ops that every device has.

    Each round turns disjoint pairs of columns until they are orthogonal; a sweep meets every pair once.
    """
    rows, columns = x.shape
    half, tiny = (columns + 1) // 2, torch.finfo(x.dtype).tiny
    largest = x.detach().abs().amax().clamp(min=tiny)
    both = torch.cat([x / largest, torch.eye(columns, dtype=x.dtype, device=x.device)])
    left, right = F.pad(both, (0, columns % 2)).chunk(2, 1)
    for _ in range((_SWEEPS + columns.bit_length()) * (2 * half - 1)):
        a, b = left[:rows], right[:rows]
        gap, cross = (b * b - a * a).sum(0), 2 * (a * b).sum(0)
        spread = (gap * gap + cross * cross + tiny).sqrt()
        tangent = cross / (gap + torch.where(gap < 0, -spread, spread))
        cosine = (1 + tangent * tangent).rsqrt()
        left, right = cosine * (left - tangent * right), cosine * (right + tangent * left)
        if half > 1:  # A round robin: the first column stays, and the others move one seat on.
            left, right = (
                torch.cat([left[:, :1], right[:, :1], left[:, 1:-1]], 1),
                torch.cat([right[:, 1:], left[:, -1:]], 1),
            )
    both = torch.cat([left, right], 1)[:, :columns]  # After whole sweeps, each column is back in its seat.
    w, order = both[:rows].norm(dim=0).sort(descending=True)
    both = both.index_select(1, order)
    return both[:rows] / torch.where(w == 0, 1, w), w * largest, both[rows:].T


def _has_lapack(x: Tensor) -> bool:
    """MPS has no kernel for an SVD, nor for the gradient of a determinant."""
    return devices.backend(x) in ("cpu", "cuda")


def _diagonals(x: Tensor) -> Tensor:
    """Each element's column less its row."""
    rows, columns = [torch.arange(size, dtype=torch.int32, device=x.device) for size in x.shape[-2:]]
    return columns - rows[:, None]


def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, *, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    """``a @ b + bias`` with NumPy's broadcasting. A vector is never transposed.

    See ``source/geometry/GeometryBatchMatMul.cpp``.

    >>> matmul(torch.ones(3, 2), torch.ones(3), transpose_a=True).tolist()
    [3.0, 3.0]
    """
    a = a.transpose(-1, -2) if transpose_a and a.ndim > 1 else a
    b = b.transpose(-1, -2) if transpose_b and b.ndim > 1 else b
    product = torch.matmul(a, b)
    return product if bias is None else product + bias
