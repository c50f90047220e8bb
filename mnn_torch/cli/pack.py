"""Put weights from a .safetensors file into a model's graph."""

import argparse
import difflib
from typing import TYPE_CHECKING

from ..format.errors import MNNError, printable
from .options import check_not_overwritten

if TYPE_CHECKING:
    from torch import Tensor

    from ..model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the .mnn file that gives the graph")
    parser.add_argument(
        "tensors", metavar="WEIGHTS", help="a .safetensors file with some or all of its weights"
    )
    parser.add_argument("output", metavar="OUT.mnn")
    choices = ("original", "float32", "fp16", *map(str, range(2, 9)))
    parser.add_argument("--weights", choices=choices, help="store them so; a number is a count of bits")


def main(args: argparse.Namespace) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    from ..loading import load
    from ..saving import save

    check_not_overwritten(args.output, args.tensors)
    model = load(args.model)
    try:
        tensors = load_file(args.tensors)
    except SafetensorError as error:
        raise MNNError(f"{args.tensors}: not a readable safetensors file: {error}") from error
    known = list(model.state_dict())
    for name, tensor in tensors.items():
        if name not in known:
            close = "".join(f"; did you mean '{item}'?" for item in difflib.get_close_matches(name, known, 1))
            raise MNNError(f"{args.tensors}: the model has no weight named '{printable(name)}'{close}")
        _assign(model, name, tensor)
    print(f"Took {len(tensors)} of the model's {len(known)} weights from {printable(args.tensors, 1000)}")
    print(
        save(model, args.output, weights=int(args.weights) if str(args.weights).isdigit() else args.weights)
    )


def _assign(model: "Model", name: str, tensor: "Tensor") -> None:
    """Set a parameter, which for a convolution or linear layer may have another width."""
    from torch import nn

    path, _, attribute = name.rpartition(".")
    layer = model.get_submodule(path)
    if isinstance(layer, nn.Conv2d) and attribute == "weight" and tensor.shape != layer.weight.shape:
        # An int8 layer's scales are for its old filters, so a plain layer takes its place.
        plain = nn.Conv2d(
            layer.groups,
            layer.groups,
            layer.kernel_size,
            layer.stride,
            layer.padding,
            layer.dilation,
            layer.groups,
        )  # type: ignore[arg-type]
        plain.bias = layer.bias
        model.set_submodule(path, layer := plain)
    setattr(layer, attribute, nn.Parameter(tensor.float()))
