"""Arguments that several subcommands share."""

import argparse
from pathlib import Path

from ..format.errors import MNNError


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


def check_not_overwritten(output: str, *inputs: str) -> None:
    if any(Path(output).resolve() == Path(path).resolve() for path in inputs):
        raise MNNError(f"{output}: writing there would overwrite an input; choose another output")


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number; input files go before the options"
        ) from None
