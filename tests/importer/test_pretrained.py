"""Well-known pretrained models against MNN. Set MNN_TORCH_PRETRAINED=1 to run: it downloads about 700 MB."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mnn_torch
from benchmarks import pretrained
from tests.support import oracle
from tests.support.checks import assert_matches

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("MNN_TORCH_PRETRAINED") != "1", reason="MNN_TORCH_PRETRAINED is not 1"),
]


class TanhGelu(torch.overrides.TorchFunctionMode):
    """Runs a source model with the GELU that the converter swaps in."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return F.gelu(args[0], approximate="tanh") if function is F.gelu else function(*args, **kwargs or {})


def error(actual, expected):
    return np.abs(np.asarray(actual) - np.asarray(expected)).max() / np.abs(np.asarray(expected)).max()


@pytest.mark.parametrize("name", pretrained.MODELS)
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
        assert_matches(actual, expected, 1e-3)
        # MNN approximates tanh too, so this only shows that the converter wrote the right model.
        assert_matches(expected, swapped, 1e-2)
