"""Getting the sample points for a call. Those of a fixed matrix are made once for each source size."""

import functools

import torch
from torch import Tensor

from ...support import devices
from ...support.internals import outside_tracers
from ...support.tracing import fusing, is_static
from .points import SamplePoints, fixed_points, points_of
from .rounding import is_exporting
from .settings import Settings
from .transforms import FixedMatrix, Size, is_separable, matrix_tensor


def sample_points(
    matrix: FixedMatrix | Tensor, source: Size, x: Tensor, s: Settings, stepping: str = "single"
) -> SamplePoints:
    """The points in a source of this size, on the device of ``x``."""
    clip = s.wrap == "zero"
    if isinstance(matrix, Tensor) or s.smooth:
        m = matrix_tensor(matrix, source, s.size, x.device)
        m = m.to(torch.promote_types(m.dtype, x.dtype) if s.smooth else torch.float32)
        return points_of(m, source, s.size, clip, stepping, s.smooth)
    if fusing() and (torch.compiler.is_compiling() or not all(map(is_static, source))):
        name, values = (matrix, ()) if isinstance(matrix, str) else ("", matrix)
        return SamplePoints(*_look_up(name, values, source, s.size, x.device, clip, stepping))
    # A trace for an engine takes them as constants. One for export holds their making, for any size.
    make = _kept_points if fusing() or _holds_data(x) else fixed_points
    return make(matrix, source, s.size, x.device, clip, stepping)


def _holds_data(x: Tensor) -> bool:
    """Whether ``x`` is real and nothing records this call, so that tables may come from outside it."""
    if devices.backend(x) == "cuda" and torch.cuda.is_current_stream_capturing():
        return False  # A graph would go on reading a table that the cache has dropped.
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta and not is_exporting()


@functools.lru_cache(maxsize=32)
def _kept_points(
    matrix: FixedMatrix, source: Size, size: Size, device: torch.device, clip: bool, stepping: str
) -> SamplePoints:
    """Made on the CPU, where that is exact and quick. They belong to no mode, transform or trace."""
    with torch.inference_mode(False), outside_tracers():
        points = fixed_points(matrix, source, size, torch.device("cpu"), clip, stepping)
        return SamplePoints._make(None if x is None else x.contiguous().to(device) for x in points)


@torch.library.custom_op("mnn_torch::image_grid", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _look_up(
    name: str,
    values: list[float],
    source: list[int],
    size: list[int],
    device: torch.device,
    clip: bool,
    stepping: str,
) -> list[Tensor]:
    points = _kept_points(name or tuple(values), tuple(source), tuple(size), device, clip, stepping)
    # Compiled code reuses the memory of its operands.
    return [table.clone(memory_format=torch.contiguous_format) for table in points if table is not None]


@_look_up.register_fake
def _(
    name: str, values: list[float], source: Size, size: Size, device: torch.device, clip: bool, stepping: str
) -> list[Tensor]:
    shapes = [(1, size[1]), (size[0], 1)] if is_separable(name or tuple(values)) else [size, size]
    tables = [torch.empty(1, *shape, dtype=torch.float32, device=device) for shape in shapes]
    return [*tables, torch.empty(1, *size, dtype=torch.bool, device=device)] if clip else tables
