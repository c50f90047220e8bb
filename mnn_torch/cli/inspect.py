"""List a model's inputs, outputs and layers, also if it cannot be imported."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .mnn file")
    parser.add_argument("--json", action="store_true", help="print JSON, with every op")


def main(args: argparse.Namespace) -> None:
    from ..reporting.summaries import summary

    result = summary(args.model)
    print(json.dumps(result.to_dict(), indent=2) if args.json else result)
