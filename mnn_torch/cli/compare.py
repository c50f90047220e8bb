"""Compare a model with the real MNN runtime, layer by layer. The status is 1 if they diverge."""

import argparse
import json

from ..support.extras import require
from .options import add_input_options, check_not_overwritten


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .mnn file")
    text = "an image or .npy file for each input in order, or a .npz file that names them (default: random)"
    parser.add_argument("inputs", metavar="INPUT", nargs="*", help=text)
    parser.add_argument(
        "--against", metavar="OTHER.mnn", help="have MNN run this file, such as a quantised copy"
    )
    text = "the error allowed, as a share of a tensor's largest magnitude (default: 0.001)"
    parser.add_argument("--tolerance", type=float, metavar="X", help=text)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--plot", metavar="OUT.png", help="also draw the errors")
    add_input_options(parser)


def main(args: argparse.Namespace) -> int:
    from ..comparing import compare
    from ..model.loading import load
    from .input_files import read_inputs

    if args.plot:
        require("plot", "matplotlib")
        check_not_overwritten(args.plot, *args.inputs, models=[args.model, args.against or args.model])
    inputs = read_inputs(load(args.model).input_specs, args.inputs, args) if args.inputs else None
    result = compare(args.model, inputs, against=args.against, tolerance=args.tolerance)
    if args.plot:
        result.plot().savefig(args.plot)
    print(json.dumps(result.to_dict(), indent=2) if args.json else result)
    return 0 if result.passed else 1
