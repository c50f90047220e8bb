"""Writing a model's source, and opening it as its new owner would."""

import ast
import runpy
import subprocess
import sys

from safetensors.torch import load_file

from mnn_torch import ops, to_source


def opened(path):
    net = runpy.run_path(path)["Net"]().eval()
    net.load_state_dict(load_file(path.with_name("weights.safetensors")))
    return net


def rewritten(model, folder):
    """The generated network, and its source."""
    path = to_source(model, folder)
    return opened(path), path.read_text()


def assert_lints(folder):
    rules = ["--isolated", "--no-cache", "--extend-select", "E,F,W,I,B,UP,SIM,C4,RUF"]
    result = subprocess.run(
        [sys.executable, "-m", "ruff", "check", *rules, folder], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def assert_public(source):
    """It imports torch and our operators, and calls nothing private."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in node.names:
                path = f"{getattr(node, 'module', '')}.{name.name}.".lstrip(".")
                assert path.startswith(("torch.", "mnn_torch.ops."))
        if isinstance(node, ast.Attribute):
            assert node.attr == "__init__" or not node.attr.startswith("_")
            assert getattr(node.value, "id", "") != "ops" or node.attr in ops.__all__
