"""ImageProcess: warp, colour conversion and normalisation as ``MNN::CV::ImageProcess`` computes them."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from ...support.devices import is_eager_on_cpu
from ...support.proxies import fx_leaf
from ...support.substitutes import substituted, tuned
from ...support.tracing import is_eager
from ..layout import Layout, from_nchw, to_nchw
from . import colour
from .colour import Channels, DestFormat, SourceFormat
from .inputs import as_batch, check_matrix_count, from_numpy, split_frame
from .pixels import sample
from .points import SamplePoints
from .settings import Filter, PerChannel, Settings, Wrap, parse_settings, parse_size
from .tables import sample_points
from .transforms import FixedMatrix, Matrix, matrix_tensor, parse_matrix

Images = Tensor | np.ndarray | Sequence[Tensor | np.ndarray]


@fx_leaf
def image_process(
    x: Images,
    size: int | Sequence[int],
    *,
    source_format: SourceFormat = "RGB",
    dest_format: DestFormat = "RGB",
    filter: Filter = "bilinear",
    wrap: Wrap = "clamp",
    padding_value: int = 0,
    matrix: Matrix = "stretch",
    mean: PerChannel = 0.0,
    normal: PerChannel = 1.0,
    dtype: torch.dtype = torch.float32,
    layout: Layout = "NHWC",
    output_layout: Layout | None = None,
    source_size: Sequence[int] | None = None,
    smooth: bool = False,
) -> Tensor:
    """Sample images through a matrix, convert their colours and return ``(level - mean) * normal``.

    Each stage rounds to whole levels as MNN does, and gradients pass straight through the roundings to
    float pixels and to a tensor matrix. See ``source/cv/ImageProcessUtils.cpp``.

    Args:
        x: A batch, one image without a batch axis, or a list of images of any sizes, which gives one
            batch. Values are uint8, or floats on the same scale of 0 to 255. A camera frame (``YUV_*``)
            has one channel and 3H/2 rows. A NumPy picture may lack the axis of its only channel.
        size: The output's (height, width).
        filter: MNN samples camera frames with "nearest" whatever this says.
        wrap: Outside the source, "clamp" repeats the edge and "zero" fills with ``padding_value``.
        matrix: From output (x, y) to source (x, y), with pixel centres on the integers: a name, 3x3 or 2x3
            numbers, or a tensor, which may hold one matrix for each sample.
        mean, normal: One number, or one for each channel of ``dest_format``. uint8 output ignores them.
        output_layout: ``layout`` unless given.
        source_size: The (height, width) of camera frames that come as flat buffers, as odd sizes must.
        smooth: Leave out every rounding, so that the gradients are the true ones.

    >>> image = torch.tensor([0, 100, 255], dtype=torch.uint8).view(1, 1, 3, 1)
    >>> image_process(image, (1, 6), source_format="GRAY", dest_format="GRAY").flatten().tolist()
    [0.0, 50.0, 100.0, 178.0, 255.0, 255.0]
    """
    settings = parse_settings(
        size, source_format, dest_format, filter, wrap, padding_value, mean, normal,
        layout, output_layout, source_size, smooth,
    )  # fmt: skip
    parsed = parse_matrix(matrix)
    settings.check(parsed, dtype)
    device = parsed.device if isinstance(parsed, Tensor) else None
    return _process(from_numpy(x, settings, device), parsed, settings, dtype)


class ImageProcess(nn.Module):
    """Module form of :func:`image_process`.

    An ``nn.Parameter`` as ``matrix`` is learned, and ``module(x, matrix)`` replaces the matrix for one
    call. A float ``dtype`` follows ``module.half()`` and its like; coordinates stay float32.

    >>> process = ImageProcess((224, 224), source_format="BGR", normal=1 / 255, output_layout="NCHW")
    >>> process([torch.zeros(480, 640, 3), torch.zeros(90, 60, 3)]).shape
    torch.Size([2, 3, 224, 224])
    """

    matrix: FixedMatrix | Tensor
    _output: Tensor

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        source_format: SourceFormat = "RGB",
        dest_format: DestFormat = "RGB",
        filter: Filter = "bilinear",
        wrap: Wrap = "clamp",
        padding_value: int = 0,
        matrix: Matrix = "stretch",
        mean: PerChannel = 0.0,
        normal: PerChannel = 1.0,
        dtype: torch.dtype = torch.float32,
        layout: Layout = "NHWC",
        output_layout: Layout | None = None,
        source_size: Sequence[int] | None = None,
        smooth: bool = False,
    ) -> None:
        super().__init__()
        self.settings = parse_settings(
            size, source_format, dest_format, filter, wrap, padding_value, mean, normal,
            layout, output_layout, source_size, smooth,
        )  # fmt: skip
        parsed = parse_matrix(matrix)
        if not isinstance(parsed, Tensor) or isinstance(parsed, nn.Parameter):
            self.matrix = parsed
        elif parsed.ndim == 3 or parsed.requires_grad:
            self.register_buffer("matrix", parsed)
        else:
            self.matrix = parse_matrix(parsed.tolist())
        self.settings.check(self.matrix, dtype)
        # Holds nothing but the output's dtype, so that casting the module casts that too.
        self.register_buffer("_output", torch.empty(0, dtype=dtype), persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        return self._output.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_precision(x: Tensor) -> Tensor:
            # Half precision cannot address the pixels of a large image.
            cast = fn(x)
            return cast if x is self._output or cast.itemsize >= min(x.itemsize, 4) else x.to(cast.device)

        return super()._apply(keeping_precision, recurse)

    def forward(self, x: Images, matrix: Matrix | None = None) -> Tensor:
        return _call(x, matrix, self.matrix, self.settings, self._output)

    def matrix_for(self, source_size: Sequence[int]) -> Tensor:
        """The matrix for a source of this (height, width), as :func:`map_boxes` takes it."""
        source = parse_size("source_size", source_size)
        return matrix_tensor(self.matrix, source, self.settings.size, self._output.device)

    def extra_repr(self) -> str:
        s, matrix = self.settings, self.matrix
        shown = f"tensor{tuple(matrix.shape)}" if isinstance(matrix, Tensor) else repr(matrix)
        options = [f"{name}={value!r}" for name, value in s._asdict().items() if name != "size" and value]
        return ", ".join([str(s.size), f"matrix={shown}", *options, f"dtype={self.dtype}"])


@fx_leaf
def _call(
    x: Images, matrix: Matrix | None, stored: FixedMatrix | Tensor, s: Settings, like: Tensor
) -> Tensor:
    """A module's call. ``like`` has the module's dtype and device."""
    if matrix is not None:
        stored = parse_matrix(matrix)
        s.check(stored, like.dtype)
    return _process(from_numpy(x, s, like.device), stored, s, like.dtype)


def _process(
    x: Tensor | Sequence[Tensor], matrix: FixedMatrix | Tensor, s: Settings, dtype: torch.dtype
) -> Tensor:
    if isinstance(x, Tensor):
        batch = as_batch(x, s)
        check_matrix_count(matrix, batch.shape[0])
        out = _process_batch(batch, matrix, s, dtype)
        return out if batch.ndim == x.ndim else out[0]
    if not isinstance(x, list | tuple) or not all(isinstance(image, Tensor) for image in x):
        raise TypeError(f"ImageProcess needs a tensor, an array or a list of those, got {type(x).__name__}")
    if not x:
        raise ValueError("ImageProcess needs at least one image, got an empty list")
    batches = [as_batch(image, s) for image in x]
    counts = [batch.shape[0] for batch in batches]
    check_matrix_count(matrix, sum(counts))
    matrices: Sequence[FixedMatrix | Tensor] = [matrix] * len(batches)
    if isinstance(matrix, Tensor) and matrix.ndim == 3 and matrix.shape[0] != 1:
        matrices = matrix.split(counts)
    jobs = list(zip(batches, matrices, strict=True))
    tensors = [*batches, matrix] if isinstance(matrix, Tensor) else batches
    if not all([is_eager(item) and not item.requires_grad for item in tensors]):  # noqa: C419
        return torch.cat([_process_batch(batch, m, s, dtype) for batch, m in jobs])
    # Each result moves into the batch while it is in the cache, and its memory serves the next.
    first = _process_batch(*jobs[0], s, dtype)
    out = first.new_empty(sum(counts), *first.shape[1:])
    for i, part in enumerate(out.split(counts)):
        part.copy_(_process_batch(*jobs[i], s, dtype) if i else first)
    return out


def _process_batch(x: Tensor, matrix: FixedMatrix | Tensor, s: Settings, dtype: torch.dtype) -> Tensor:
    if (whole := substituted(image_process, x, matrix, s, dtype)) is not None:
        return whole
    work = torch.float32
    if s.smooth:
        work = torch.promote_types(torch.promote_types(work, x.dtype), dtype)
        work = torch.promote_types(work, matrix.dtype) if isinstance(matrix, Tensor) else work

    exact = not s.smooth and not torch.compiler.is_compiling()

    def read(image: Tensor, points: SamplePoints, bilinear: bool, fill: int) -> Sequence[Tensor]:
        levels = _by_kernel(image, points, bilinear, fill, None, True) if exact else None
        return (sample(image, points, bilinear, fill, s.smooth, work) if levels is None else levels).unbind(1)

    if s.source_format in colour.CAMERA_FORMATS:
        luma, chroma = split_frame(x, s)
        source = (luma.shape[2], luma.shape[3])
        planes = read(luma, sample_points(matrix, source, x, s), False, s.padding_value)
        if s.dest_format != "GRAY":
            pair = read(chroma, sample_points(matrix, source, x, s, "chroma"), False, 128)
            planes = [*planes, *(pair[::-1] if s.source_format == "YUV_NV21" else pair)]
    else:
        image, bilinear = to_nchw(x, s.layout), s.filter == "bilinear"
        stepping = "quads" if image.shape[1] == 4 and not bilinear else "single"
        points = sample_points(matrix, (image.shape[2], image.shape[3]), x, s, stepping)
        if exact and (out := _in_one_pass(image, points, s, dtype)) is not None:
            return out
        planes = read(image, points, bilinear, s.padding_value)

    planes = colour.convert(planes, s.source_format, s.dest_format, s.smooth)
    if dtype != torch.uint8:
        work = torch.promote_types(work, dtype)
        planes = [
            (p.to(work) - mean) * normal for p, mean, normal in zip(planes, s.mean, s.normal, strict=True)
        ]
    return from_nchw(torch.stack(planes, 1).to(dtype), s.output_layout).contiguous()


def _in_one_pass(image: Tensor, points: SamplePoints, s: Settings, dtype: torch.dtype) -> Tensor | None:
    """Where the conversion only picks channels, the kernel does the later stages too."""
    if (picks := colour.picks(s.source_format, s.dest_format)) is None or dtype == torch.float64:
        return None
    channels = Channels.unscaled(picks) if dtype == torch.uint8 else Channels(tuple(picks), s.mean, s.normal)
    bilinear, planar = s.filter == "bilinear", s.output_layout != "NHWC"
    out = _by_kernel(image, points, bilinear, s.padding_value, channels, planar)
    return None if out is None else from_nchw(out.to(dtype), s.output_layout).contiguous()


def _by_kernel(
    image: Tensor, points: SamplePoints, bilinear: bool, fill: int, channels: Channels | None, planar: bool
) -> Tensor | None:
    """``pixels.scaled_samples`` by the native engine, if that traces this call or the call is a plain one."""
    options = bilinear, fill, channels or Channels.unscaled(range(image.shape[1])), planar
    if is_eager_on_cpu(image):
        return tuned("image").sample(image, points, *options)
    return substituted(sample, image, points, *options)
