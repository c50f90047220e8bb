"""What an exported program needs in order to load."""

import subprocess
import sys

import pytest
import torch

import mnn_torch
from mnn_torch import data
from tests.cases.suppression import CASES

LOADING = """
import sys, torch
torch.export.load("plain.pt2")
assert "mnn_torch" not in sys.modules
import mnn_torch.ops.suppression
print(torch.export.load("boxes.pt2").module()(*torch.load("inputs.pt")).tolist())
"""


@pytest.mark.slow
def test_only_suppression_needs_the_library(tmp_path):
    case, plain = CASES[0], mnn_torch.load(data.UPSCALER)
    torch.export.save(torch.export.export(plain, plain.example_inputs()), tmp_path / "plain.pt2")
    torch.export.save(torch.export.export(case.model(), case.inputs()), tmp_path / "boxes.pt2")
    torch.save(case.inputs(), tmp_path / "inputs.pt")
    result = subprocess.run([sys.executable, "-c", LOADING], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.strip() == str(case.expected()[0].tolist()), result.stderr
