"""The 3x3 matrices that take output pixels to source pixels, and points and boxes mapped through them."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ...support.checks import check_choice
from .rounding import divide

MatrixName = Literal["stretch", "identity", "letterbox", "center_crop"]
Matrix = MatrixName | Tensor | Sequence[float] | Sequence[Sequence[float]]
# A name, or nine numbers row by row: hashable, and out of reach of ``Module.half``.
FixedMatrix = str | tuple[float, ...]
Size = tuple[int, int]


def parse_matrix(matrix: Any) -> FixedMatrix | Tensor:
    """Check a matrix argument. Numbers become a flat tuple; names and tensors are returned as they are."""
    if isinstance(matrix, str):
        check_choice("matrix", matrix, MatrixName)
        return matrix
    if isinstance(matrix, Tensor):
        if matrix.ndim not in (2, 3) or tuple(matrix.shape[-2:]) not in ((3, 3), (2, 3)):
            raise ValueError(f"matrix must be 3x3 or 2x3, or a batch of them, got {tuple(matrix.shape)}")
        return matrix
    rows = matrix.tolist() if isinstance(matrix, np.ndarray) else matrix
    if isinstance(rows, list | tuple):
        if all(isinstance(row, list | tuple) and len(row) == 3 for row in rows):
            rows = [value for row in rows for value in row]
        if len(rows) in (6, 9) and all(_is_finite(value) for value in rows):
            return tuple([float(value) for value in (*rows, 0, 0, 1)[:9]])
    raise ValueError(f"matrix must be a name, a tensor, or 3x3 or 2x3 finite numbers, got {matrix!r}")


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and -math.inf < float(value) < math.inf


def is_separable(matrix: FixedMatrix) -> bool:
    """Whether the matrix only scales and shifts, so that rows and columns can be handled apart."""
    return isinstance(matrix, str) or (matrix[1], matrix[3], *matrix[6:]) == (0, 0, 0, 0, 1)


def matrix_tensor(matrix: FixedMatrix | Tensor, source: Size, size: Size, device: torch.device) -> Tensor:
    """The matrix as (3, 3) or (N, 3, 3), in float32 at least. It is made on the device, not copied there."""
    if isinstance(matrix, Tensor):
        m = matrix.to(device, torch.promote_types(matrix.dtype, torch.float32))
        if m.shape[-2] == 3:
            return m
        last = torch.eye(3, dtype=m.dtype, device=device)[2:]
        return torch.cat([m, last.expand(*m.shape[:-2], 1, 3)], -2)
    if matrix == "identity":
        return torch.eye(3, dtype=torch.float32, device=device)
    if not isinstance(matrix, str):
        return _vector(matrix, device).view(3, 3)
    inner, outer = _vector(source[::-1], device), _vector(size[::-1], device)
    scale, shift = divide(inner, outer), torch.zeros_like(inner)
    if matrix != "stretch":
        scale = (scale.amax(0) if matrix == "letterbox" else scale.amin(0)).expand(2)
        # A margin of whole output pixels puts the picture's first row and column exactly on the grid.
        margin = (outer - (inner / scale).round()) / 2
        shift = shift - (margin.floor() if matrix == "letterbox" else margin.ceil()) * scale
    zero, one = torch.zeros_like(scale[0]), torch.ones_like(scale[0])
    return torch.stack([scale[0], zero, shift[0], zero, scale[1], shift[1], zero, zero, one]).view(3, 3)


def _vector(values: Sequence[float], device: torch.device) -> Tensor:
    one = torch.ones((), dtype=torch.float32, device=device)
    return torch.stack([one * value for value in values])


def project(m: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Map points in MNN's order of operations. The leading axes of ``m`` broadcast with ``x`` and ``y``."""
    u, v = [x * m[..., row, 0] + y * m[..., row, 1] + m[..., row, 2] for row in range(2)]
    z = x * m[..., 2, 0] + (y * m[..., 2, 1] + m[..., 2, 2])
    scale = torch.where(z == 0, 0, torch.where(z == 0, 1, z).reciprocal())
    return u * scale, v * scale


def map_points(points: Tensor, matrix: Tensor) -> Tensor:
    """Take (..., 2) points (x, y) in the output back to the source image.

    ``matrix`` is (3, 3), or (N, 3, 3) for points of shape (N, ..., 2); ``ImageProcess.matrix_for`` gives it.
    Its inverse maps the other way, as labels need.

    >>> map_points(torch.tensor([[10.0, 20.0]]), torch.tensor([[2.0, 0, 1], [0, 3, 0], [0, 0, 1]])).tolist()
    [[21.0, 60.0]]
    """
    if points.ndim == 0 or points.shape[-1] != 2:
        raise ValueError(f"points must be (..., 2), got shape {tuple(points.shape)}")
    if not isinstance(parse_matrix(matrix), Tensor):
        raise TypeError(f"matrix must be a tensor, such as ImageProcess.matrix_for gives, got {matrix!r}")
    m = matrix_tensor(matrix, (1, 1), (1, 1), points.device)
    if m.ndim == 3:
        if points.ndim < 2 or m.shape[0] not in (1, points.shape[0]):
            raise ValueError(f"{m.shape[0]} matrices need as many samples, got shape {tuple(points.shape)}")
        m = m.reshape(m.shape[0], *[1] * (points.ndim - 2), 3, 3)
    points = points.to(torch.promote_types(points.dtype, m.dtype))
    return torch.stack(project(m.to(points.dtype), points[..., 0], points[..., 1]), -1)


def map_boxes(boxes: Tensor, matrix: Tensor) -> Tensor:
    """Take (..., 4) boxes (x1, y1, x2, y2) back to the source: the upright box around the mapped corners.

    >>> mirror = torch.tensor([[-1.0, 0, 99], [0, 1, 0], [0, 0, 1]])
    >>> map_boxes(torch.tensor([10.0, 20, 30, 40]), mirror).tolist()
    [69.0, 20.0, 89.0, 40.0]
    """
    if boxes.ndim == 0 or boxes.shape[-1] != 4:
        raise ValueError(f"boxes must be (..., 4), got shape {tuple(boxes.shape)}")
    x1, y1, x2, y2 = boxes.unbind(-1)
    corners = map_points(torch.stack([x1, y1, x2, y1, x2, y2, x1, y2], -1).unflatten(-1, (4, 2)), matrix)
    return torch.cat([corners.amin(-2), corners.amax(-2)], -1)
