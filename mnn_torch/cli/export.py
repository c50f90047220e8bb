"""Write a model as ONNX, and check the result in ONNX Runtime."""

import argparse

from .options import add_batching_option, add_input_options, check_not_overwritten


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .mnn file")
    parser.add_argument("output", metavar="OUT.onnx")
    text = "examples to trace and check with, as for run (default: random ones)"
    parser.add_argument("inputs", metavar="INPUT", nargs="*", help=text)
    parser.add_argument(
        "--tensor", action="append", metavar="NAME", help="export up to this tensor; repeatable"
    )
    text = "take any number of samples (default: where the graph allows)"
    parser.add_argument("--free-batch", action=argparse.BooleanOptionalAction, help=text)
    text = "keep the file's free dimensions free, or fix them at the examples' (default: free)"
    parser.add_argument("--free-sizes", action=argparse.BooleanOptionalAction, default=True, help=text)
    parser.add_argument("--opset", type=int, help="the ONNX operator set (default: torch's choice)")
    text = "the largest error, as a share of the largest value (default: 0.001, or 0.1 for int8 activations)"
    parser.add_argument("--tolerance", type=float, help=text)
    add_batching_option(parser)
    add_input_options(parser)


def main(args: argparse.Namespace) -> None:
    from ..exporting import export_onnx
    from ..model.loading import load
    from .input_files import read_inputs

    check_not_overwritten(args.output, *args.inputs, models=[args.model])
    model = load(args.model, outputs=args.tensor, batching=args.batching)
    given = read_inputs(model.input_specs, args.inputs, args) if args.inputs else None
    inputs = [given[spec.name] for spec in model.input_specs] if given else None
    options = {name: getattr(args, name) for name in ("free_batch", "free_sizes", "opset", "tolerance")}
    print(export_onnx(model, args.output, inputs, **options))
