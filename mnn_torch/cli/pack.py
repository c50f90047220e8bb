"""Put weights from a .safetensors file or a torch checkpoint into a model's graph."""

import argparse
import difflib
from typing import TYPE_CHECKING, Any

from ..format.errors import MNNError, printable
from .options import check_saving

if TYPE_CHECKING:
    from torch import Tensor

    from ..model.module import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the .mnn file that gives the graph")
    parser.add_argument(
        "tensors",
        metavar="WEIGHTS",
        help="a .safetensors file or a saved state_dict, with some or all of its weights",
    )
    parser.add_argument("output", metavar="OUT.mnn")
    choices = ("original", "float32", "fp16", *map(str, range(2, 9)))
    parser.add_argument("--weights", choices=choices, help="store them so; a number is a count of bits")


def main(args: argparse.Namespace) -> None:
    from ..model.checkpoints import fit_checkpoint
    from ..model.loading import load
    from ..saving import save
    from .checkpoints import read_checkpoint

    check_saving(args.output, args.model, args.tensors)
    model = load(args.model)
    tensors = read_checkpoint(args.tensors)
    known = list(model.state_dict())
    fit_checkpoint(model, model.source, tensors, "")
    for name in tensors:
        if name not in known:
            close = "".join(f"; did you mean '{item}'?" for item in difflib.get_close_matches(name, known, 1))
            raise MNNError(f"{args.tensors}: the model has no weight named '{printable(name)}'{close}")
    _fit_heads(model, tensors)
    for name, tensor in tensors.items():
        _make_room(model, name, tensor)
    model.load_state_dict(tensors, strict=False)
    print(f"Took {len(tensors)} of the model's {len(known)} weights from {printable(args.tensors, 1000)}")
    storage: Any = int(args.weights) if str(args.weights).isdigit() else args.weights
    print(save(model, args.output, weights=storage))


def _fit_heads(model: "Model", tensors: dict[str, "Tensor"]) -> None:
    """Where a head's weight has another width, resize that layer and what follows it."""
    from ..editing.heads import fit_heads

    before = {name: weight.shape for name, weight in model.named_parameters()}
    fit_heads(model, {key.removesuffix(".weight"): len(x) for key, x in tensors.items() if x.ndim})
    changed = [name for name, weight in model.named_parameters() if weight.shape != before[name]]
    if missing := [name for name in changed if name not in tensors]:
        key = next(name for name in changed if name in tensors)
        raise MNNError(f"'{key}' has another width, so '{missing[0]}' has to be given too")


def _make_room(model: "Model", name: str, tensor: "Tensor") -> None:
    """Give a parameter the shape of ``tensor``: a convolution or linear layer may have another width."""
    from torch import nn

    path, _, attribute = name.rpartition(".")
    layer, old = model.get_submodule(path), model.get_parameter(name)
    if not tensor.is_floating_point() or tensor.ndim != old.ndim or tensor.shape[2:] != old.shape[2:]:
        given = f"{tensor.dtype} {list(tensor.shape)}"
        raise MNNError(f"'{name}' needs floats shaped like {list(old.shape)}, got {given}")
    if tensor.shape == old.shape:
        return
    if isinstance(layer, nn.Conv2d) and attribute == "weight":
        # An int8 layer's scales are for its old filters, so a plain layer takes its place.
        depthwise = layer.groups > 1 and layer.groups == layer.out_channels
        groups = len(tensor) if depthwise else layer.groups
        window: Any = layer.kernel_size, layer.stride, layer.padding, layer.dilation
        plain = nn.Conv2d(groups, groups, *window, groups=groups)  # type: ignore[misc]
        plain.bias = layer.bias
        model.set_submodule(path, layer := plain)
    setattr(layer, attribute, nn.Parameter(tensor.float()))
