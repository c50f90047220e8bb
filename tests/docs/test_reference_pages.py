"""The API page names everything that is public, and the command line's page every option."""

import argparse
import re
from pathlib import Path

import pytest
import torch

import mnn_torch
from mnn_torch import cli, data, extend, format, ops

DOCS = Path(__file__).parents[2] / "docs"


def documented(page):
    """The words with which the page's code spans start."""
    return set(re.findall(r"`(?:mnn_torch\.)?([\w-]+)[^`\n]*`", (DOCS / page).read_text()))


@pytest.mark.parametrize("module", [mnn_torch, ops, extend, format], ids=lambda module: module.__name__)
def test_every_public_name_is_on_the_api_page(module):
    assert set(module.__all__) - documented("api.md") - {"ops"} == set()


def test_every_member_of_a_model_is_on_the_api_page():
    model = mnn_torch.load(data.UPSCALER)
    inherited = dir(torch.fx.symbolic_trace(torch.nn.ReLU()))
    own = set(dir(model)) - set(inherited) - dict(model.named_children()).keys()
    assert {name for name in own if not name.startswith("_")} - documented("api.md") == set()


@pytest.mark.parametrize("command", cli._COMMANDS, ids=lambda command: command.__name__)
def test_every_command_and_option_is_on_its_page(command):
    command.add_arguments(parser := argparse.ArgumentParser("command", add_help=False))
    options = re.findall(r"(?<![\w-])--?[a-z][\w-]*", parser.format_usage())
    assert {command.__name__.rpartition(".")[2], *options} - documented("command-line.md") == set()
