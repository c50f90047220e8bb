"""Well-known pretrained models against MNN. MNN_TORCH_PRETRAINED=1 runs all, and downloads about 700 MB."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mnn_torch
from benchmarks import pretrained
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.downloads import needs_downloads

PROMISED = 1e-4


class TanhGelu(torch.overrides.TorchFunctionMode):
    """Runs a source model with the GELU that the converter swaps in."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return F.gelu(args[0], approximate="tanh") if function is F.gelu else function(*args, **kwargs or {})


def error(actual, expected):
    return np.abs(np.asarray(actual) - np.asarray(expected)).max() / np.abs(np.asarray(expected)).max()


def test_ci_names_one_of_the_models():
    script = (Path(__file__).parents[2] / ".ci/run").read_text()
    (named,) = re.findall(r"MNN_TORCH_PRETRAINED-(.+)}", script)
    assert named in [entry.repository for entry in pretrained.MODELS.values()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=needs_downloads([x.repository])) for name, x in pretrained.MODELS.items()],
)
@torch.no_grad()
def test_import_matches_mnn_and_the_source(name):
    entry, path = pretrained.MODELS[name], pretrained.converted(name)
    model, source = mnn_torch.load(path), pretrained.source_model(name)
    for sizes in ((1, 128), (2, 37)):
        inputs = entry.inputs(*sizes[: len(entry.free_axes)])
        actual, expected = model.run(inputs)["output"], oracle.run(path, inputs)["output"]
        original = source(*inputs.values())
        with TanhGelu():
            swapped = source(*inputs.values())
        print(
            f"\n{name} {list(next(iter(inputs.values())).shape)}: {error(actual, expected):.1e} from MNN, "
            f"which is {error(expected, original):.1e} from the source, "
            f"or {error(expected, swapped):.1e} with the tanh GELU"
        )
        assert_matches(actual, expected, PROMISED)
        # MNN approximates tanh too, so this only shows that the converter wrote the right model.
        assert_matches(expected, swapped, 1e-2)
