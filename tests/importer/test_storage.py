"""A converted network matches MNN however the converter stores its weights."""

import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.format import open_model
from mnn_torch.format.weights import storage
from tests.support import oracle
from tests.support.checks import assert_matches

SYMMETRIC, SPARSE = "--weightQuantAsymmetric=0", "--detectSparseSpeedUp"


def bits(count, *flags):
    return ("--weightQuantBits", str(count), *flags)


FLAGS = {
    "float32": ((), "float32"),
    "fp16": (("--fp16",), "fp16"),
    **{f"int{n}": (bits(n), f"int{n}") for n in range(2, 9)},
    **{f"int{n}-symmetric": (bits(n, SYMMETRIC), f"int{n}") for n in (3, 8)},
    "block": (bits(4, "--weightQuantBlock", "32"), "int4"),
    "block-symmetric": (bits(8, "--weightQuantBlock", "32", SYMMETRIC), "int8"),
    "half-scales": (bits(4, "--weightQuantScaleBit", "16"), "int4"),
    "hqq": (bits(4, "--hqq"), "int4"),
    "sparse": ((SPARSE,), "float32 sparse"),
    "sparse-int8": (bits(8, SPARSE), "int8 sparse"),
    "sparse-symmetric": (bits(8, SPARSE, SYMMETRIC), "int8 sparse"),
    "external": (("--saveExternalData",), "float32"),
    "external-fp16": (("--saveExternalData", "--fp16"), "fp16"),
    "external-block": (bits(4, "--saveExternalData", "--weightQuantBlock", "32"), "int4"),
}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 64, 3, 2, 1),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3, padding=1, groups=64),
            nn.Conv2d(64, 64, 1),
            nn.ReLU6(),
            nn.Conv2d(64, 32, 3, groups=2),
            nn.ConvTranspose2d(32, 64, 3, 2),
        )
        self.norm, self.head = nn.LayerNorm(64), nn.Linear(64, 20)
        self.table = nn.Parameter(torch.randn(64, 20))
        with torch.no_grad():
            self.norm.weight.uniform_(0.5, 1.5)
            self.norm.bias.uniform_(-0.5, 0.5)
            self.features[3].weight.mul_(
                8 * (torch.rand(64, 64, 1, 1) < 0.06)
            )  # Sparse enough to be stored so.

    def forward(self, x):
        pooled = self.norm(self.features(x).mean((2, 3)))
        return self.head(pooled)[:, None] * self.table


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The network as ONNX."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("storage") / "network.mnn"
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    oracle.convert_torch(Network().eval(), {"x": torch.rand(1, 3, 16, 16)}, path, dynamic_axes=axes)
    return path.with_suffix(".onnx")


@pytest.mark.slow
@pytest.mark.parametrize("name", FLAGS)
def test_matches_mnn(name, source, tmp_path):
    flags, expected_storage = FLAGS[name]
    path = oracle.convert(source, tmp_path / "network.mnn", *flags)
    file = open_model(path)
    assert expected_storage in map(storage, file.net.oplists)
    assert file.external == name.startswith("external")
    model = mnn_torch.load(path)
    for shape in (1, 3, 16, 16), (3, 3, 21, 14):
        x = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        assert_matches(model(x), oracle.run(path, {"x": x}), 1e-5)
