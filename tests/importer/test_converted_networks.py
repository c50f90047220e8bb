"""Torch models that go through ONNX and MNN's converter, and must come back the same at two input shapes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mnn_torch
from mnn_torch.format import read
from mnn_torch.format.schema import OpType
from tests.support import oracle
from tests.support.checks import assert_matches

pytestmark = pytest.mark.slow


def round_trip(folder, build, first, second, *flags):
    """Check a module at two lists of input shapes, and return the op types that its file holds."""
    torch.manual_seed(0)
    module = build().eval()
    names = [f"x{i}" for i in range(len(first))]
    free = {
        name: {axis: f"{name}_{axis}" for axis in range(len(a)) if a[axis] != b[axis]}
        for name, a, b in zip(names, first, second, strict=True)
    }
    examples = dict(zip(names, map(torch.randn, first), strict=True))
    path = oracle.convert_torch(module, examples, folder / "model.mnn", *flags, dynamic_axes=free)
    model = mnn_torch.load(path)
    for shapes in (first, second):
        inputs = [torch.randn(shape) for shape in shapes]
        assert_matches(model.run(dict(zip(names, inputs, strict=True))), module(*inputs), 1e-5)
    return {op.type for op in read(path.read_bytes()).oplists}


def randomised(norm):
    for tensor in norm.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return norm


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), randomised(nn.BatchNorm2d(outputs)), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 5), block(5, 7), block(7, 9)])
        self.up = nn.ConvTranspose2d(9, 7, 2, stride=2)
        self.merge = nn.ModuleList([block(14, 5), block(10, 6)])
        self.head = nn.Conv2d(6, 2, 1)

    def forward(self, x):
        fine = self.down[0](x)
        middle = self.down[1](F.max_pool2d(fine, 2))
        y = self.up(self.down[2](F.max_pool2d(middle, 2)))
        y = F.pad(y, [0, middle.shape[3] - y.shape[3], 0, middle.shape[2] - y.shape[2]])
        y = F.interpolate(self.merge[0](torch.cat([middle, y], 1)), fine.shape[2:], mode="bilinear")
        return self.head(self.merge[1](torch.cat([fine, y], 1)))


def test_unet(tmp_path):
    round_trip(tmp_path, UNet, [(1, 3, 16, 24)], [(2, 3, 22, 15)])


@pytest.mark.parametrize("flags", [(), ("--transformerFuse",)], ids=["plain", "fused"])
def test_group_norm(tmp_path, flags):
    def build():
        norms = [randomised(nn.GroupNorm(groups, 6)) for groups in (2, 6)]
        return nn.Sequential(nn.Conv2d(3, 6, 3), norms[0], nn.SiLU(), nn.Conv2d(6, 6, 1), norms[1])

    round_trip(tmp_path, build, [(1, 3, 8, 9)], [(3, 3, 11, 6)], *flags)


class Warp(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.flow, self.options = nn.Conv2d(3, 2, 3), options

    def forward(self, x):
        return F.grid_sample(x, self.flow(x).permute(0, 2, 3, 1), **self.options)


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    [("bilinear", "zeros", False), ("bilinear", "border", True), ("nearest", "zeros", True)],
)
def test_grid_sampling(tmp_path, mode, padding, corners):
    def build():
        return Warp(mode=mode, padding_mode=padding, align_corners=corners)

    assert OpType.GridSample in round_trip(tmp_path, build, [(1, 3, 8, 9)], [(2, 3, 11, 6)])


def test_convolution_and_deconvolution_1d(tmp_path):
    def build():
        return nn.Sequential(
            nn.Conv1d(3, 6, 5, stride=2, padding=2),
            nn.LeakyReLU(),
            nn.Conv1d(6, 6, 3, dilation=2, groups=6),
            nn.ConvTranspose1d(6, 4, 4, stride=2, padding=1),
            nn.ConvTranspose1d(4, 2, 3, stride=3, output_padding=1, groups=2),
        )

    round_trip(tmp_path, build, [(1, 3, 20)], [(2, 3, 33)])


class Attention(nn.Module):
    """A pre-norm block with three heads, spelled in one of the ways that the converter tells apart."""

    def __init__(self, spelling):
        super().__init__()
        self.spelling, self.norm = spelling, randomised(nn.LayerNorm(12))
        self.q, self.k, self.v, self.out = (nn.Linear(12, 12, bias=spelling == "masked") for _ in range(4))

    def forward(self, x):
        (batch, length, _), y = x.shape, self.norm(x)
        q, k, v = (layer(y).view(batch, length, 3, 4).transpose(1, 2) for layer in (self.q, self.k, self.v))
        if self.spelling == "masked":
            future = torch.arange(length) > torch.arange(length)[:, None]
            y = (q @ k.transpose(2, 3) / 2 + future.float() * -1e9).softmax(-1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v)
        return x + self.out(y.transpose(1, 2).reshape(batch, length, 12))


@pytest.mark.parametrize("flags", [(), ("--transformerFuse",)], ids=["plain", "fused"])
@pytest.mark.parametrize("spelling", ["masked", "unmasked"])
def test_attention(tmp_path, spelling, flags):
    kinds = round_trip(tmp_path, lambda: Attention(spelling), [(1, 5, 12)], [(2, 9, 12)], *flags)
    assert (OpType.Attention in kinds) == bool(flags)


def test_torch_encoder_layer(tmp_path):
    def build():
        return nn.Sequential(nn.TransformerEncoderLayer(12, 3, 20, batch_first=True))

    round_trip(tmp_path, build, [(1, 5, 12)], [(2, 5, 12)])


def test_torch_encoder_layer_with_gelu_matches_mnn(tmp_path):
    """The converter swaps GELU for an approximation, so the source is no reference for this file."""
    torch.manual_seed(0)
    layer = nn.Sequential(nn.TransformerEncoderLayer(12, 3, 20, activation="gelu", batch_first=True)).eval()
    x, axes = torch.randn(2, 5, 12), {"x": {0: "batch"}}
    path = oracle.convert_torch(layer, {"x": x}, tmp_path / "model.mnn", dynamic_axes=axes)
    for batch in (x, x[:1]):
        assert_matches(mnn_torch.load(path)(batch), oracle.run(path, {"x": batch}), 1e-5)
