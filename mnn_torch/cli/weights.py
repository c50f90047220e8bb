"""Write a model's weights to a .safetensors file, as float32 under their layers' names."""

import argparse
from pathlib import Path

from ..format.errors import printable
from .options import check_not_overwritten


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .mnn file")
    parser.add_argument("output", metavar="OUT.safetensors")


def main(args: argparse.Namespace) -> None:
    from safetensors.torch import save

    from ..model.loading import load
    from ..saving.atomic import replacing
    from ..support.sizes import own_copy

    check_not_overwritten(args.output, models=[args.model])
    state = load(args.model).state_dict()
    with replacing(Path(args.output)) as file:
        file.write(save({name: own_copy(x) for name, x in state.items()}))
    count = sum(x.numel() for x in state.values())
    print(f"Wrote {printable(args.output, 1000)}: {len(state)} tensors, {count:,} numbers")
