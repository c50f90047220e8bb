"""Talk to the language model in an MNN-LLM folder."""

import argparse
import sys
from collections.abc import Iterator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="a folder with a config.json, or that file")
    parser.add_argument("--prompt", metavar="TEXT", help="answer this and stop, instead of reading lines")
    parser.add_argument("--system", metavar="TEXT", help="the system message (default: the folder's)")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="the longest answer")
    parser.add_argument("--greedy", action="store_true", help="always take the likeliest token")
    parser.add_argument("--seed", type=int, metavar="N", help="make the sampling repeatable")
    parser.add_argument("--device", help="where to run, such as cuda (default: cpu)")


def main(args: argparse.Namespace) -> None:
    import torch

    from .. import llm

    model, tokenizer = llm.load(args.folder, device=args.device)

    from ..llm.conversation import Conversation

    if args.seed is not None:
        torch.manual_seed(args.seed)
    options = {} if args.max_new_tokens is None else {"max_new_tokens": args.max_new_tokens}
    conversation = Conversation(
        model, tokenizer, args.system, **options, **{"do_sample": False} if args.greedy else {}
    )
    for question in _questions() if args.prompt is None else [args.prompt]:
        conversation.answer(question)


def _questions() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line := line.removeprefix("\N{BYTE ORDER MARK}").strip():
            yield line
