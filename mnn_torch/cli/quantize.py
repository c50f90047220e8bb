"""Quantise a model to a folder of pictures or arrays."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..format.errors import MNNError, printable
from .options import add_input_options, check_not_overwritten, check_saving

if TYPE_CHECKING:
    from torch import Tensor

    from ..model.module import Model

_ARRAYS = (".npy", ".npz")
_PICTURES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".avif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .mnn file")
    text = "a folder of pictures, .npy files or, for several inputs, .npz files; or one such file"
    parser.add_argument("data", metavar="DATA", help=text)
    parser.add_argument("output", metavar="OUT.mnn")
    text = "round only the weights, to so many bits (default: weights and activations in int8)"
    parser.add_argument("--weights", type=int, choices=range(2, 9), help=text)
    parser.add_argument("--block", type=int, metavar="N", help="with --weights, a scale for every N channels")
    parser.add_argument("--max-size", type=int, metavar="BYTES", help="widen layers up to this file size")
    parser.add_argument(
        "--max-error", type=float, metavar="X", help="widen layers until the error is this low"
    )
    parser.add_argument("--samples", type=int, metavar="N", help="how many to keep (default: 32 or more)")
    parser.add_argument("--no-winograd", action="store_true", help="run every int8 layer directly")
    parser.add_argument("--plot", metavar="FILE.png", help="draw each layer's error")
    add_input_options(parser)


def main(args: argparse.Namespace) -> None:
    from ..model.loading import load
    from ..quantizing import quantize, report
    from ..saving import save
    from ..support.extras import require

    paths, passed_over = _find(Path(args.data))
    check_saving(args.output, args.model, *map(str, paths))
    if args.plot:
        require("plot", "matplotlib")
        check_not_overwritten(args.plot, *paths, models=[args.model])
    for target in filter(None, (args.output, args.plot)):
        if not Path(target).parent.is_dir():
            raise MNNError(f"{target}: its folder does not exist")
    model, current = load(args.model), list[Path]()
    print(f"Reading {len(paths)} files; passed over {passed_over} that are no pictures or arrays")
    width: dict[str, Any] = {"weights": args.weights, "activations": None} if args.weights else {}
    limits = {"max_size": args.max_size, "max_error": args.max_error, "samples": args.samples}
    forms = {"block": args.block, "winograd": not args.no_winograd}
    try:
        result = quantize(model, _batches(model, paths, args, current), **forms, **width, **limits)
    except ValueError as error:
        reason = str(error).replace("pass activations=None", "give --weights")
        if current and reason.startswith("calibration batch"):
            reason = f"{current[0]}:{reason.partition(':')[2]}"
        raise MNNError(reason) from error
    saved = save(result, args.output)
    print(report(result))
    if args.plot:
        report(result).plot().savefig(args.plot)
    print(f"Wrote {printable(args.output, 1000)}: {saved.size:,} bytes")


def _find(data: Path) -> tuple[list[Path], int]:
    """The pictures and arrays in a folder and those below it, and the number of other files."""
    if not data.is_dir():
        data.stat()
        return [data], 0
    files = sorted(path for path in data.rglob("*") if path.is_file())
    # Hidden ones are thumbnails, notebooks' backups and macOS's "._" companions.
    shown = (path for path in files if not any(part.startswith(".") for part in path.relative_to(data).parts))
    if not (paths := [path for path in shown if path.suffix.lower() in _ARRAYS + _PICTURES]):
        raise MNNError(f"{data}: holds no pictures or arrays, among {len(files)} files")
    return paths, len(files) - len(paths)


def _batches(
    model: "Model", paths: Sequence[Path], options: argparse.Namespace, current: list[Path]
) -> Iterator[dict[str, "Tensor"]]:
    """Each file's inputs. ``current`` holds the file that was read last, for messages."""
    from .input_files import read_inputs

    pictures = any(path.suffix.lower() not in _ARRAYS for path in paths)
    plain = argparse.Namespace(mean=[[0]], normal=[[1]], bgr=False, size=None)
    for path in paths:
        current[:] = [path]
        is_array = path.suffix.lower() in _ARRAYS
        yield read_inputs(model.input_specs, [str(path)], plain if is_array and pictures else options)
