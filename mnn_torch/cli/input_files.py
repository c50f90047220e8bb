"""Turning the files named on the command line into a model's inputs."""

import argparse
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..graph.specs import TensorSpec
from ..model.inputs import InputError, describe
from ..ops import ImageProcess

_MODES = {1: "RGB", 3: "RGB", 4: "RGBA"}
_DAMAGE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


def read_inputs(
    specs: Sequence[TensorSpec], paths: Sequence[str], options: argparse.Namespace
) -> dict[str, Tensor]:
    """Inputs by name. A ``.npz`` gives the ones it names, and other files fill the rest in order.

    Several files for a model's only input are joined into a batch.
    """
    named: dict[str, Tensor] = {}
    unnamed: list[tuple[str, np.ndarray | Image.Image]] = []
    by_name = {spec.name: spec for spec in specs}
    for path in paths:
        content = _read(path)
        if not isinstance(content, dict):
            unnamed.append((path, content))
        elif content.keys() & by_name.keys():
            named |= {
                name: _from_array(path, x, by_name[name]) for name, x in content.items() if name in by_name
            }
        elif len(content) == 1 or all(name.startswith("arr_") for name in content):
            unnamed += [(path, array) for array in content.values()]
        else:
            raise InputError(f"{path}: holds {', '.join(content)}, but the inputs are {', '.join(by_name)}")
    adjusts = options.mean != [[0]] or options.normal != [[1]] or options.bgr or options.size
    if adjusts and not any(isinstance(content, Image.Image) for _, content in unnamed):
        raise InputError("--mean, --normal, --bgr and --size apply to images; arrays are passed as they are")
    remaining = [spec for spec in specs if spec.name not in named]
    if len(specs) == len(remaining) == 1 and len(unnamed) > 1:
        samples = [_convert(path, content, specs[0], options) for path, content in unnamed]
        if any(x.shape[1:] != samples[0].shape[1:] or x.ndim < 2 for x in samples):
            shapes = [list(x.shape) for x in samples]
            raise InputError(f"cannot make one batch of shapes {shapes}; for images, see --size")
        return {specs[0].name: torch.cat(samples)}
    if len(unnamed) != len(remaining):
        count = len(named) + len(unnamed)
        raise InputError(f"expected {len(specs)} inputs ({', '.join(map(describe, specs))}), got {count}")
    return named | {s.name: _convert(*item, s, options) for s, item in zip(remaining, unnamed, strict=True)}


def open_photo(path: str | Path) -> Image.Image:
    """A photo the way up that viewers show it, with 8 bits a channel."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    # Pillow's own conversion would clip deep grey instead of scaling it. It opens 16-bit PGM as "I".
    if image.mode.startswith("I;16") or (image.mode, file.format) == ("I", "PPM"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range; scale them and save a .npy file")
    return image.convert("RGBA") if image.mode == "P" else image


def _read(path: str) -> np.ndarray | dict[str, np.ndarray] | Image.Image:
    try:
        if Path(path).suffix.lower() not in (".npy", ".npz"):
            return open_photo(path)
        content = np.load(path)
        return content if isinstance(content, np.ndarray) else dict(content)
    except (*_DAMAGE, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _convert(
    path: str, content: np.ndarray | Image.Image, spec: TensorSpec, options: argparse.Namespace
) -> Tensor:
    if isinstance(content, np.ndarray):
        return _from_array(path, content, spec)
    return _from_image(path, content, spec, options)


def _from_array(path: str, array: np.ndarray, spec: TensorSpec) -> Tensor:
    dtype = str(spec.dtype).removeprefix("torch.")
    if array.dtype.kind in "fiub":
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype)
        if spec.dtype.is_floating_point or np.array_equal(converted, array):
            return torch.from_numpy(converted)
    raise InputError(
        f"{path}: input {describe(spec)} takes {dtype}, which cannot hold these {array.dtype} values"
    )


def _from_image(path: str, image: Image.Image, spec: TensorSpec, options: argparse.Namespace) -> Tensor:
    # Exports from TensorFlow through ONNX are tagged NCHW with their channels last, so look at the sizes too.
    axes = (-1, -3) if spec.layout == "NHWC" or len(spec.shape) == 3 else (-3, -1)
    fitting = [
        axis
        for sizes in (_MODES, (-1,))
        for axis in axes
        if len(spec.shape) in (3, 4) and spec.shape[axis] in sizes
    ]
    if not fitting or spec.dtype not in (torch.float32, torch.uint8):
        raise InputError(f"{path}: input {describe(spec)} is not an image; give it a .npy or .npz file")
    last = fitting[0] == -1
    channels = spec.shape[fitting[0]] if spec.shape[fitting[0]] > 0 else 3
    stored = spec.shape[-3:-1] if last else spec.shape[-2:]
    free = [size < 0 or (len(spec.shape) == 3 and -1 in stored) for size in stored]
    size = options.size or [
        own if f else fixed for f, own, fixed in zip(free, image.size[::-1], stored, strict=True)
    ]
    mean, normal = (
        [number for group in groups for number in group] for groups in (options.mean, options.normal)
    )
    process = ImageProcess(
        (size[0], size[1]),
        source_format=_MODES[channels],  # type: ignore[arg-type]
        dest_format="GRAY"
        if channels == 1
        else _MODES[channels].replace("RGB", "BGR" if options.bgr else "RGB"),  # type: ignore[arg-type]
        mean=mean[0] if len(mean) == 1 else mean,
        normal=normal[0] if len(normal) == 1 else normal,
        dtype=spec.dtype,
        output_layout="NHWC" if last else "NCHW",
    )
    batch = process(torch.from_numpy(np.array(image.convert(_MODES[channels])))[None])
    return batch if len(spec.shape) == 4 else batch[0]
