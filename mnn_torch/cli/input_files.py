"""Turning the files named on the command line into a model's inputs."""

import argparse
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..graph.specs import TensorSpec
from ..model.inputs import InputError, describe
from ..ops import ImageProcess

_MODES = {1: "RGB", 3: "RGB", 4: "RGBA"}
_DAMAGE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


class _Item(NamedTuple):
    """An array or a picture, and the input that its file names it for."""

    path: str
    name: str | None
    content: np.ndarray | Image.Image


def read_inputs(
    specs: Sequence[TensorSpec], paths: Sequence[str], options: argparse.Namespace
) -> dict[str, Tensor]:
    """Inputs by name. A ``.npz`` gives the ones it names, and other files fill the rest in order.

    Several files for one input are joined into a batch: any for a model's only input, or those that name it.
    """
    given = [item for path in paths for item in _items(path, [spec.name for spec in specs])]
    adjusts = options.mean != [[0]] or options.normal != [[1]] or options.bgr or options.size
    if adjusts and not any(isinstance(item.content, Image.Image) for item in given):
        raise InputError("--mean, --normal, --bgr and --size apply to images; arrays are passed as they are")
    groups = {spec.name: [x for x in given if x.name == spec.name or len(specs) == 1] for spec in specs}
    unnamed = [item for item in given if item.name is None and len(specs) != 1]
    remaining = [group for group in groups.values() if not group]
    if len(unnamed) != len(remaining):
        count = len(specs) - len(remaining) + len(unnamed)
        raise InputError(f"expected {len(specs)} inputs ({', '.join(map(describe, specs))}), got {count}")
    for group, item in zip(remaining, unnamed, strict=True):
        group.append(item)
    if len(counts := {len(group) for group in groups.values()} - {1}) > 1:
        raise InputError(f"cannot make one batch: the inputs come in {sorted(counts)} files each")
    return {spec.name: _batch(groups[spec.name], spec, options, len(specs) == 1) for spec in specs}


def _items(path: str, names: Sequence[str]) -> list[_Item]:
    content = _read(path)
    if not isinstance(content, dict):
        return [_Item(path, None, content)]
    if content.keys() & names:
        return [_Item(path, name, array) for name, array in content.items() if name in names]
    if len(content) == 1 or all(name.startswith("arr_") for name in content):
        return [_Item(path, None, array) for array in content.values()]
    raise InputError(f"{path}: holds {', '.join(content)}, but the inputs are {', '.join(names)}")


def _batch(items: Sequence[_Item], spec: TensorSpec, options: argparse.Namespace, alone: bool) -> Tensor:
    first, *rest = samples = [_convert(item.path, item.content, spec, options) for item in items]
    has_batch = spec.shape[:1] == (1,)
    # Each file repeats what the samples share, such as a table or a setting.
    if not rest or (not alone and not has_batch and all(torch.equal(x, first) for x in rest)):
        return first
    is_picture = any(isinstance(item.content, Image.Image) for item in items)
    if first.ndim < (4 if is_picture else 1 if has_batch else 2):
        raise InputError(f"cannot make one batch: input {describe(spec)} has no axis for samples")
    if any(x.shape[1:] != first.shape[1:] or x.ndim != first.ndim for x in rest):
        shapes = [list(x.shape) for x in samples]
        raise InputError(f"cannot make one batch of shapes {shapes}; for images, see --size")
    return torch.cat(samples)


def open_photo(path: str | Path) -> Image.Image:
    """A photo the way up that viewers show it, with 8 bits a channel."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    # Pillow's own conversion would clip deep grey instead of scaling it. It opens 16-bit PGM as "I".
    if image.mode.startswith("I;16") or (image.mode, file.format) == ("I", "PPM"):
        deep = np.asarray(image)
        grey = Image.fromarray((deep >> 8).astype(np.uint8))
        if image.has_transparency_data:
            grey.putalpha(Image.fromarray(deep != image.info["transparency"]))
        return grey
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range; scale them and save a .npy file")
    return image.convert("RGBA") if image.has_transparency_data else image


def _pixels(image: Image.Image, mode: str) -> Tensor:
    """A model that takes no alpha sees a transparent picture as viewers show it, on white."""
    if mode == "RGB" and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return torch.from_numpy(np.array(image.convert(mode)))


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
    batch = process(_pixels(image, _MODES[channels])[None])
    return batch if len(spec.shape) == 4 else batch[0]
