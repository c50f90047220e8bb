"""Bands, diagonals and factorisations of the matrices on a tensor's last two axes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .reduction import widen


def band_part(x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Keep ``lower`` diagonals below the main one and ``upper`` above it. A negative count keeps them all."""
    lower, upper, diagonal = lower.reshape(()), upper.reshape(()), _diagonals(x)
    return torch.where(((lower < 0) | (-diagonal <= lower)) & ((upper < 0) | (diagonal <= upper)), x, 0)


def eye_like(x: Tensor, offset: Tensor | int = 0) -> Tensor:
    """Ones on the diagonal that lies ``offset`` above the main one, in the shape and dtype of ``x``."""
    return (_diagonals(x) == offset).to(x.dtype).expand(x.shape)


def determinant(x: Tensor) -> Tensor:
    return torch.linalg.det(widen(x)).to(x.dtype)


def svd(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``w, u, vt`` with ``x == u * w @ vt``. There is a singular value per column, largest first."""
    rows, columns = x.shape
    tall = F.pad(widen(x), (0, 0, 0, torch.sym_max(columns - rows, 0)))
    u, w, vt = torch.linalg.svd(tall, full_matrices=False)
    return w.to(x.dtype), u[:rows].to(x.dtype), vt.to(x.dtype)


def _diagonals(x: Tensor) -> Tensor:
    """Each element's column less its row."""
    rows, columns = [torch.arange(size, dtype=torch.int32, device=x.device) for size in x.shape[-2:]]
    return columns - rows[:, None]
