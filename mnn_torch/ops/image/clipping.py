"""Which pixels of each run lie inside the source, for the wrap "zero". MNN pads the others."""

import torch
from torch import Tensor

from ...support.devices import is_eager_on_cpu
from .rounding import in_double, without_nan

# Each end of a run is cut at most once an axis; rounding at a corner can ask for one cut more.
_CUTS = 6


def cut_runs(
    m: Tensor, start: Tensor, end: Tensor, left: Tensor, count: Tensor, height: int, width: int
) -> tuple[Tensor, Tensor]:
    """Cut each run to the source (Cohen-Sutherland): the first kept pixel, and one past the last."""
    affine = (m[..., 2, 0] == 0) & (m[..., 2, 1] == 0) & (m[..., 2, 2] == 1)
    inverse = _invert(m, affine[..., None, None])
    du, dv = (end - start).unbind()
    slope = torch.where(du.abs() > 0.01, dv / du, 0)
    coslope = torch.where(slope.abs() > 0.01, du / dv, 0)
    limit = torch.stack([torch.ones_like(du) * (width - 1), torch.ones_like(du) * (height - 1)])
    first, stop = torch.zeros_like(du), count.expand(du.shape)
    for done in range(_CUTS + 1):
        start_in, end_in = [point.clamp(min=0).minimum(limit) for point in (start, end)]
        start_off, end_off = (start - start_in).sign(), (end - end_in).sign()
        missed = (start_off * end_off > 0).any(0)
        if done == _CUTS:
            break
        at_start = (start_off != 0).any(0) & ~missed
        at_end = (end_off != 0).any(0) & ~missed & ~at_start
        if is_eager_on_cpu(m) and not (at_start | at_end).any():
            break
        u, v = torch.where(at_start, start, end).unbind()
        u_in, v_in = torch.where(at_start, start_in, end_in).unbind()
        point = torch.where(
            u != u_in,
            torch.stack([u_in, v + slope * (u_in - u)]),
            torch.stack([u + coslope * (v_in - v), v_in]),
        )
        column = _column(inverse, affine, point[0], point[1])
        first = torch.where(at_start, _rounded(column) - left, first)
        stop = torch.where(at_end, column.floor() + 1 - left, stop)
        start, end = torch.where(at_start, point, start), torch.where(at_end, point, end)
    return _within_run(first, stop, count, missed)


def cut_level_runs(
    scale: Tensor, shift: Tensor, start: Tensor, end: Tensor, left: Tensor, count: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """:func:`cut_runs` where ``u = x * scale + shift`` along one source row, so that each end is cut once."""
    ends = torch.stack([start, end])
    kept = ends.clamp(min=0).minimum(torch.ones_like(ends) * (width - 1))
    inverse = scale.reciprocal()
    start_column, end_column = (kept * inverse - shift * inverse).unbind()
    start_off, end_off = (ends - kept).sign().unbind()
    first = torch.where(start_off != 0, _rounded(start_column) - left, 0)
    stop = torch.where(end_off != 0, end_column.floor() + 1 - left, count)
    return _within_run(first, stop, count, start_off * end_off > 0)


def _rounded(column: Tensor) -> Tensor:
    whole = column.floor()
    return whole + (column - whole >= 0.5)


def _within_run(first: Tensor, stop: Tensor, count: Tensor, missed: Tensor) -> tuple[Tensor, Tensor]:
    first = without_nan(first).clamp(min=0).minimum(count)
    return first, torch.where(missed, first, without_nan(stop).minimum(count).maximum(first))


def _column(inverse: Tensor, affine: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """The output column of a source point. ``Matrix::mapXY`` adds in another order than ``mapPoints``."""
    a, b, c, _, _, _, g, h, i = inverse.flatten(-2).unbind(-1)
    return torch.where(affine, u * a + (v * b + c), (u * a + v * b + c) * (u * g + v * h + i).reciprocal())


def _invert(m: Tensor, affine: Tensor) -> Tensor:
    """The inverse as ``Matrix::invert`` rounds it: a cut on a pixel centre depends on the last bit."""

    def cofactors(m: Tensor) -> Tensor:
        a, b = m.roll(-1, -2), m.roll(-2, -2)
        return a.roll(-1, -1) * b.roll(-2, -1) - a.roll(-2, -1) * b.roll(-1, -1)

    eye = torch.eye(3, dtype=m.dtype, device=m.device)
    upright = affine & (m[..., :1, 1:2] == 0) & (m[..., 1:2, :1] == 0)
    wide = cofactors(in_double(m))
    scale = (wide * m)[..., :1, :].sum(-1, keepdim=True).reciprocal()
    inverse = (torch.where(affine, wide, cofactors(m)).transpose(-1, -2) * scale).to(m.dtype)
    direct = (eye - m.triu(1)) * (m * eye).sum(-1, keepdim=True).reciprocal()
    return torch.where(upright, direct, inverse)


# A compiler sees one op. It is spared hundreds of tiny steps, and cannot fuse a rounding away.
cut_runs_op = torch.library.custom_op("mnn_torch::image_clip", cut_runs, mutates_args=())
cut_runs_op.register_fake(
    lambda m, start, *_: (start.new_empty(start.shape[1:]), start.new_empty(start.shape[1:]))
)
