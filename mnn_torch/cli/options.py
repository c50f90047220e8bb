"""Arguments that several subcommands share."""

import argparse
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from ..format.errors import MNNError
from ..format.files import side_file_paths


def add_input_options(parser: argparse.ArgumentParser) -> None:
    """How images become tensors; :func:`mnn_torch.cli.input_files.read_inputs` takes the result."""
    group = parser.add_argument_group(
        "images", "A pixel value v, from 0 to 255, becomes (v - mean) * normal."
    )
    for name, default in (("mean", 0.0), ("normal", 1.0)):
        text = f"one number, or one per channel as in 1,2,3 (default: {default:g})"
        group.add_argument(f"--{name}", type=_numbers, nargs="+", default=[[default]], metavar="X", help=text)
    group.add_argument("--bgr", action="store_true", help="give the model blue first")
    text = "resize to this (default: the model's size, or the image's where the model's is free)"
    group.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help=text)


def add_batching_option(parser: argparse.ArgumentParser) -> None:
    text = (
        "whether a longer first axis counts samples, or goes into the graph (default: what the graph shows)"
    )
    parser.add_argument("--batching", choices=("auto", "samples", "graph"), default="auto", help=text)


def check_not_overwritten(output: str | Path, *inputs: str | Path, models: Sequence[str] = ()) -> None:
    """Refuse an output that is, under any name, one of ``inputs`` or ``models`` or a model's side file."""
    if not os.path.exists(output):
        return
    side_files = (path for model in models for path in side_file_paths(Path(model)))
    for path in itertools.chain(inputs, models, side_files):
        if os.path.exists(path) and os.path.samefile(output, path):
            raise MNNError(f"{output}: writing there would overwrite an input, {path}; choose another output")


def check_saving(output: str, model: str, *inputs: str) -> None:
    """The same for a model and its side file, which may replace the model that they were made from."""
    in_place = os.path.realpath(output) == os.path.realpath(model)
    for path in (output, f"{output}.weight"):
        check_not_overwritten(path, *inputs, models=[] if in_place else [model])


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number; input files go before the options"
        ) from None
