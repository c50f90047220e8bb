"""The ImageProcess settings closest to an OpenCV or torchvision pipeline, and their MNN source text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch

from ...support.checks import check_choice
from .process import ImageProcess
from .settings import PerChannel, Settings, parse_size, per_channel
from .transforms import Size

Interpolation = Literal["bilinear", "nearest", "nearest-exact"]

# MNN's Python module has no names for the formats after BGRA, NV21 aside, but takes their numbers.
_FORMATS = "RGBA RGB BGR GRAY BGRA YCrCb YUV HSV XYZ BGR555 BGR565 YUV_NV21 YUV_NV12 YUV_I420 HSV_FULL"


@dataclass(frozen=True)
class Preprocessing:
    """ImageProcess settings for sources of one size: a module for training, and source text for the device.

    >>> setup = Preprocessing.from_opencv((480, 640), (240, 320), mean=127.5, std=128)
    >>> setup.matrix[:6], setup.mean, setup.normal[0]
    ((2.0, 0.0, 0.5, 0.0, 2.0, 0.5), (127.5, 127.5, 127.5), 0.0078125)
    """

    source_size: Size
    matrix: tuple[float, ...]
    settings: Settings
    dtype: torch.dtype

    @property
    def mean(self) -> tuple[float, ...]:
        return self.settings.mean

    @property
    def normal(self) -> tuple[float, ...]:
        return self.settings.normal

    @classmethod
    def from_module(cls, process: ImageProcess, source_size: Sequence[int]) -> Self:
        """What ``process`` does to a source of this (height, width), its learned matrix included."""
        matrix = process.matrix_for(source_size)
        if matrix.numel() != 9:
            raise ValueError(f"MNN's settings hold one matrix, got {matrix.shape[0]}")
        source = parse_size("source_size", source_size)
        return cls(source, tuple(matrix.flatten().tolist()), process.settings, process.dtype)

    @classmethod
    def from_opencv(
        cls,
        source_size: Sequence[int],
        size: Sequence[int],
        *,
        crop: int | Sequence[int] | None = None,
        interpolation: Interpolation = "bilinear",
        scale: float = 1.0,
        mean: PerChannel = 0.0,
        std: PerChannel = 1.0,
        **options: Any,
    ) -> Self:
        """Match ``cv2.resize``, an optional centre crop, and ``(pixel * scale - mean) / std``.

        Sizes are (height, width), unlike OpenCV's. A ``crop`` larger than ``size`` pads with
        ``padding_value``, which makes a letterbox. ``options`` go to :class:`ImageProcess`; unless they say
        otherwise the source is BGR and keeps its channel order.
        """
        resized = parse_size("size", size)
        out = resized if crop is None else parse_size("crop", crop)
        corner = [int((inner - outer) / 2) for inner, outer in zip(resized, out, strict=True)]
        source_format = options.setdefault("source_format", "BGR")
        options.setdefault("dest_format", "BGR" if source_format.startswith("YUV_") else source_format)
        return cls._match(source_size, resized, out, corner, interpolation, scale, mean, std, options)

    @classmethod
    def from_torchvision(
        cls,
        source_size: Sequence[int],
        size: int | Sequence[int],
        *,
        crop: int | Sequence[int] | None = None,
        interpolation: Interpolation = "bilinear",
        mean: PerChannel = 0.0,
        std: PerChannel = 1.0,
        **options: Any,
    ) -> Self:
        """Match ``Resize(size)``, ``CenterCrop(crop)``, ``ToTensor()`` and ``Normalize(mean, std)``.

        One number as ``size`` is the shorter side. MNN cannot antialias, so a shrunk image matches
        ``antialias=False``. PIL's nearest is "nearest-exact". ``options`` go to :class:`ImageProcess`; the
        output is NCHW unless they say otherwise.
        """
        source = parse_size("source_size", source_size)
        if isinstance(size, list | tuple) and len(size) == 1:
            size = size[0]
        resized = parse_size("size", size)
        if not isinstance(size, list | tuple):
            resized = (resized[0] * source[0] // min(source), resized[1] * source[1] // min(source))
        out = resized if crop is None else parse_size("crop", crop)
        margins = [(inner - outer) / 2 for inner, outer in zip(resized, out, strict=True)]
        corner = [round(margin) if margin > 0 else int(margin) for margin in margins]
        options.setdefault("output_layout", "NCHW")
        return cls._match(source, resized, out, corner, interpolation, 1 / 255, mean, std, options)

    @classmethod
    def _match(
        cls,
        source_size: Sequence[int],
        resized: Size,
        out: Size,
        corner: Sequence[int],
        interpolation: Interpolation,
        scale: float,
        mean: PerChannel,
        std: PerChannel,
        options: dict[str, Any],
    ) -> Self:
        check_choice("interpolation", interpolation, Interpolation)
        source, dest = parse_size("source_size", source_size), options.get("dest_format", "RGB")
        means, stds = per_channel("mean", mean, dest), per_channel("std", std, dest)
        if scale == 0 or 0 in stds:
            raise ValueError(f"scale and std must not be zero, got scale={scale} and std={std}")
        (sy, ty), (sx, tx) = [
            _axis(*axis, interpolation) for axis in zip(source, resized, corner, strict=True)
        ]
        process = ImageProcess(
            out,
            filter="bilinear" if interpolation == "bilinear" else "nearest",
            wrap="zero" if out[0] > resized[0] or out[1] > resized[1] else "clamp",
            matrix=[sx, 0, tx, 0, sy, ty],
            mean=[value / scale for value in means],
            normal=[scale / value for value in stds],
            **options,
        )
        return cls.from_module(process, source)

    def module(self, **options: Any) -> ImageProcess:
        """An :class:`ImageProcess` for sources of ``source_size``. ``options`` override the settings."""
        return ImageProcess(
            **{**self.settings._asdict(), "matrix": self.matrix, "dtype": self.dtype, **options}
        )

    def cpp(self) -> str:
        """C++ statements that set up ``process``, an ``MNN::CV::ImageProcess``."""
        s = self.settings
        lines = [
            "MNN::CV::ImageProcess::Config config;",
            f"config.sourceFormat = MNN::CV::{s.source_format};",
            f"config.destFormat = MNN::CV::{s.dest_format};",
            f"config.filterType = MNN::CV::{s.filter.upper()};",
            f"config.wrap = MNN::CV::{self._wrap};",
            *[
                " ".join(f"config.{name}[{i}] = {_number(value)}f;" for i, value in enumerate(values))
                for name, values in (("mean", s.mean), ("normal", s.normal))
            ],
            "MNN::CV::Matrix matrix;",
            f"matrix.setAll({', '.join(f'{_number(value)}f' for value in self.matrix)});",
            "std::shared_ptr<MNN::CV::ImageProcess> process(",
            "    MNN::CV::ImageProcess::create(config), MNN::CV::ImageProcess::destroy);",
            "process->setMatrix(matrix);",
            f"process->setPadding({int(s.padding_value)});",
            f"// process->convert({self._arguments});",
        ]
        return "\n".join(lines)

    def python(self) -> str:
        """Python statements that set up ``process``, an ``MNN.CVImageProcess``."""
        s = self.settings
        lines = [
            "process = MNN.CVImageProcess({",
            f'    "sourceFormat": {_FORMATS.split().index(s.source_format)},  # {s.source_format}',
            f'    "destFormat": {_FORMATS.split().index(s.dest_format)},  # {s.dest_format}',
            f'    "filterType": MNN.CV_Filter_{"BILINEAL" if s.filter == "bilinear" else "NEAREST"},',
            f'    "wrap": MNN.CV_Wrap_{self._wrap},',
            f'    "mean": ({", ".join(map(_number, (*s.mean, 0, 0, 0)[:4]))}),',
            f'    "normal": ({", ".join(map(_number, (*s.normal, 1, 1, 1)[:4]))}),',
            "})",
            "matrix = MNN.CVMatrix()",
            f"matrix.write([{', '.join(map(_number, self.matrix))}])",
            "process.setMatrix(matrix)",
            f"process.setPadding({int(s.padding_value)})",
            f"# process.convert({self._arguments})",
        ]
        return "\n".join(lines)

    @property
    def _wrap(self) -> str:
        return "ZERO" if self.settings.wrap == "zero" else "CLAMP_TO_EDGE"

    @property
    def _arguments(self) -> str:
        return f"pixels, {self.source_size[1]}, {self.source_size[0]}, 0, tensor"


def _axis(length: int, resized: int, corner: int, interpolation: Interpolation) -> tuple[float, float]:
    """The scale and shift that take an output index to the source position which the library reads."""
    scale = length / resized
    if interpolation == "bilinear":
        return scale, (corner + 0.5) * scale - 0.5
    # The libraries round down and MNN to nearest. Their positions lie on a lattice, and aiming between
    # its points keeps MNN's float32 drift from tipping a tie.
    lattice = math.gcd(length, resized) / resized
    if interpolation == "nearest":
        return scale, corner * scale - 0.5 + lattice / 2
    return scale, (corner + 0.5) * scale - 0.5 + lattice / 4


def _number(value: float) -> str:
    """The shortest text that reads back as the same float32."""
    return str(np.float32(value))
