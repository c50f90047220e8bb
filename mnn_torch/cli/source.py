"""Write a model as readable Python source, with its weights in a .safetensors file."""

import argparse

from ..format.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .mnn file")
    parser.add_argument("folder", metavar="FOLDER", help="where to write model.py and weights.safetensors")
    parser.add_argument("--tensor", action="append", metavar="NAME", help="end at this tensor; repeatable")
    text = "write the architecture of a file whose weights were stripped"
    parser.add_argument("--random-weights", action="store_true", help=text)


def main(args: argparse.Namespace) -> None:
    from ..editing.source import WEIGHTS, to_source
    from ..model.loading import load

    model = load(
        args.model, outputs=args.tensor, missing_weights="random" if args.random_weights else "error"
    )
    path = to_source(model, args.folder)
    print(f"Wrote {printable(str(path), 1000)} and {WEIGHTS} beside it")
