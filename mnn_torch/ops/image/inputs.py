"""The images and matrices of a call, checked and seen as batches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..layout import to_nchw
from . import colour
from .settings import Settings
from .transforms import FixedMatrix


def from_numpy(x: Any, s: Settings, device: torch.device | None) -> Any:
    """``x`` with each array as a tensor. OpenCV gives grey pictures and camera frames no channel axis."""
    if isinstance(x, list | tuple):
        return [from_numpy(image, s, device) if isinstance(image, np.ndarray) else image for image in x]
    if not isinstance(x, np.ndarray):
        return x
    # torch takes neither the negative strides of image[..., ::-1] nor a read-only buffer.
    pixels = torch.from_numpy(np.require(x, requirements=["C", "W"])).to(device)
    if x.ndim == 2 and s.source_size is None:
        return pixels.unsqueeze(-1 if s.layout == "NHWC" else 0)
    return pixels


def as_batch(x: Tensor, s: Settings) -> Tensor:
    if x.dtype != torch.uint8 and not x.is_floating_point():
        raise TypeError(f"ImageProcess needs uint8 or float pixels, got {x.dtype}")
    batch = x.unsqueeze(0) if x.ndim in (1, 3) else x
    if s.source_size is not None:
        height, width = s.source_size
        length = height * width + 2 * ((height + 1) // 2) * ((width + 1) // 2)
        if batch.ndim < 2 or batch.flatten(1).shape[1] != length:
            raise ValueError(f"a {height}x{width} frame has {length} values, got shape {tuple(x.shape)}")
        return batch
    channels = colour.channels(s.source_format)
    if batch.ndim != 4 or to_nchw(batch, s.layout).shape[1] != channels:
        wanted = f"H, W, {channels}" if s.layout == "NHWC" else f"{channels}, H, W"
        raise ValueError(
            f"{s.source_format} images in {s.layout} must be (N, {wanted}) or ({wanted}), "
            f"got shape {tuple(x.shape)}"
        )
    height, width = to_nchw(batch, s.layout).shape[2:]
    if height == 0 or width == 0:
        raise ValueError(f"ImageProcess needs at least one pixel, got shape {tuple(x.shape)}")
    if s.source_format in colour.CAMERA_FORMATS and (height % 3 or width % 2):
        raise ValueError(
            f"a {s.source_format} frame needs 3H/2 rows and an even width, got shape {tuple(x.shape)}; "
            "pass a frame of odd size as a flat buffer, with source_size"
        )
    return batch


def check_matrix_count(matrix: FixedMatrix | Tensor, images: int) -> None:
    if isinstance(matrix, Tensor) and matrix.ndim == 3 and matrix.shape[0] != 1 and matrix.shape[0] != images:
        raise ValueError(f"{images} images need one matrix or {images}, got {matrix.shape[0]}")


def split_frame(x: Tensor, s: Settings) -> tuple[Tensor, Tensor]:
    """View camera frames as luma (N, 1, H, W) and chroma (N, 2, ceil(H/2), ceil(W/2)) in stored order."""
    if s.source_size is None:
        rows, width = to_nchw(x, s.layout).shape[2:]
        half = (rows // 3, width // 2)
        height = half[0] * 2
    else:
        height, width = s.source_size
        half = ((height + 1) // 2, (width + 1) // 2)
    flat = x.flatten(1)
    luma, rest = flat[:, : height * width].unflatten(1, (1, height, width)), flat[:, height * width :]
    if s.source_format == "YUV_I420":
        return luma, rest.unflatten(1, (2, *half))
    return luma, rest.unflatten(1, (*half, 2)).permute(0, 3, 1, 2)
