"""List a model's inputs, outputs and layers, also if it cannot be imported."""

import argparse
import json
import os


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .mnn file, or the folder of a language model")
    parser.add_argument("--json", action="store_true", help="print JSON, with every op")


def main(args: argparse.Namespace) -> None:
    if os.path.isdir(args.model):
        from ..llm.summaries import as_text, describe

        facts = describe(args.model)
        print(json.dumps(facts, indent=2) if args.json else as_text(facts))
        return

    from ..reporting.summaries import summary

    result = summary(args.model)
    print(json.dumps(result.to_dict(), indent=2) if args.json else result)
