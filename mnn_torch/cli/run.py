"""Run a model on arrays or images, and write its outputs to a .npz file."""

import argparse
import zipfile

from ..format.errors import MNNError, printable
from .options import add_batching_option, add_input_options, check_not_overwritten


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .mnn file")
    text = "an image or .npy file for each input in order, or a .npz file that names them"
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help=text)
    parser.add_argument("-o", "--output", default="outputs.npz", help="where to write (default: outputs.npz)")
    parser.add_argument(
        "--tensor", action="append", metavar="NAME", help="return this tensor instead; repeatable"
    )
    parser.add_argument("--device", default="cpu", help="cpu, cuda, mps and so on (default: cpu)")
    add_batching_option(parser)
    add_input_options(parser)


def main(args: argparse.Namespace) -> None:
    import numpy as np
    import torch

    from ..model.loading import load
    from .input_files import read_inputs

    check_not_overwritten(args.output, *args.inputs, models=[args.model])
    device = torch.device(args.device)
    if device.type != "cpu" and device.type != getattr(
        torch.accelerator.current_accelerator(True), "type", None
    ):
        raise MNNError(f"this build of torch, on this machine, has no {device.type} device")
    model = load(args.model, outputs=args.tensor, batching=args.batching, device=device)
    inputs = read_inputs(model.input_specs, args.inputs, args)
    with torch.inference_mode():
        outputs = model.run({name: x.to(device) for name, x in inputs.items()})
    # Not np.savez: it takes names as keywords, and a model may have an output called "file".
    with zipfile.ZipFile(args.output, "w") as archive:
        for name, x in outputs.items():
            array = x.cpu().numpy()
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
            span = f", from {array.min():.4g} to {array.max():.4g}" if array.size else ""
            print(f"{printable(name)}: {array.dtype} {list(array.shape)}{span}")
    print(f"Wrote {printable(args.output, 1000)}")
