"""The ``mnn-torch`` command. A subcommand imports torch only when it runs, so that ``--help`` is quick."""

import argparse
import codecs
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from ..format.errors import MNNError, printable
from . import chat, compare, demo, export, inspect, pack, quantize, run, source, weights

_COMMANDS = (inspect, run, compare, weights, pack, quantize, export, source, chat, demo)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. The status is 0 on success, 1 when a check fails and 2 on any error."""
    _allow_any_text()
    parser = argparse.ArgumentParser(prog="mnn-torch", description="Work with MNN models through PyTorch.")
    parser.add_argument("--version", action="version", version=f"mnn-torch {version('mnn-torch')}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command.main)
        command.add_arguments(subparser)
    args = parser.parse_args(argv)
    try:
        return args.command(args) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # The reader left, as `head` does.
        return 0
    except (MNNError, OSError, ImportError, ValueError, RuntimeError, IndexError, MemoryError) as error:
        print(f"mnn-torch: {printable(' '.join(str(error).splitlines()), 4000)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _allow_any_text() -> None:
    """Under a legacy code page, print a table's rule as dashes and the rest of what it lacks as escapes."""

    def substitute(error: UnicodeError) -> tuple[str, int]:
        assert isinstance(error, UnicodeEncodeError)
        text = error.object[error.start : error.end].replace("\N{BOX DRAWINGS LIGHT HORIZONTAL}", "-")
        return text.encode("ascii", "backslashreplace").decode(), error.end

    codecs.register_error("mnn_torch", substitute)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="mnn_torch")
