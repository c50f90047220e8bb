"""``optimize``: the same results as MNN or torch, from compiled code where it says so."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mnn_torch
from mnn_torch import data, ops
from mnn_torch.format.schema import BinaryOp, BinaryOpOperation, OpType, Reshape
from tests.importer.quantized import networks
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph

pytestmark = pytest.mark.filterwarnings("error:the model runs uncompiled")


class Mixed(nn.Module):
    """The layers of a mobile network, at odd sizes."""

    def __init__(self):
        super().__init__()
        self.stem, self.wide = nn.Conv2d(3, 64, 3, 2, 1), nn.Conv2d(64, 64, 3, padding=1)
        self.depthwise = nn.Conv2d(64, 64, (3, 5), (2, 1), (2, 1), (2, 1), groups=64)
        self.left, self.right = nn.Conv2d(64, 10, 1), nn.Conv2d(64, 10, 3, padding=1)

    def forward(self, x):
        x = F.relu6(self.depthwise(self.wide(self.stem(x).relu())))
        x = torch.cat([self.left(x), self.right(x)], 1)
        n, _, h, w = x.shape
        x = F.interpolate(x.view(n, 2, 10, h, w).transpose(1, 2).reshape(n, 20, h, w), scale_factor=2.0)
        return F.interpolate(x, size=(37, 51), mode="bilinear", align_corners=True), x.mean((2, 3))


def test_a_copy_that_matches_the_source_network(tmp_path, capsys):
    source, x = Mixed().eval(), torch.rand(2, 3, 45, 39)
    free = {"x": {0: "n", 2: "h", 3: "w"}}
    model = mnn_torch.load(oracle.convert_torch(source, {"x": x}, tmp_path / "m.mnn", dynamic_axes=free))
    state = torch.get_rng_state()
    fast = mnn_torch.optimize(model, (x,))
    assert "Compiling" in capsys.readouterr().err
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.is_grad_enabled()
    assert all(weight.requires_grad for weight in model.parameters())

    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
    same_shape, other_shape = torch.rand(2, 45, 39, 3).permute(0, 3, 1, 2), torch.rand(1, 3, 30, 52)
    assert fast.is_prepared(same_shape)
    assert not fast.is_prepared(other_shape)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(fast, given := [x, same_shape, other_shape, x.clone().requires_grad_()]))
    for actual, item in zip(results, given, strict=True):
        assert_matches(actual, source(item), 1e-5)
        assert all(y.is_contiguous() and not y.requires_grad for y in actual)
    assert_matches(fast.run({"x": x}), source(x), 1e-5)

    with pytest.raises(mnn_torch.InputError, match="channels"):
        fast(torch.rand(2, 45, 39, 3))
    with pytest.raises(RuntimeError, match="keeps its device and dtype"):
        fast.half()
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(fast)
    assert_matches(copy.deepcopy(fast).to("cpu").eval()(x), source(x), 1e-5)


def test_int8_model_matches_mnn(tmp_path):
    path = networks.quantize(networks.seeded(networks.Network), tmp_path, 16, "EMA")
    fast = mnn_torch.optimize(mnn_torch.load(path), torch.tensor(networks.images(1, 16)), progress=False)
    for size in 16, 24:
        x = networks.images(1, size, seed=1)
        assert_matches(fast(torch.tensor(x)), oracle.run(path, {fast.input_specs[0].name: x}), 1e-6)


def test_preprocessing_is_still_exact():
    image = torch.randint(0, 256, (1, 301, 480, 3), dtype=torch.uint8)
    both = nn.ModuleList(ops.ImageProcess(size, source_format="BGR") for size in [(97, 131), (64, 160)])
    both.forward = lambda x: {"odd": both[0](x), "whole": both[1](x)}
    fast = mnn_torch.optimize(both, image, progress=False)
    assert fast.is_prepared(image)
    assert_matches(fast(image), both(image), 0)  # tests/image holds the eager result to MNN's.


def test_results_whose_size_depends_on_data(tmp_path):
    class Bright(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 2, 3)

        def forward(self, x):
            return (self.conv(x) > 0).nonzero()

    source, x = Bright(), torch.randn(1, 3, 6, 7)
    fast = mnn_torch.optimize(mnn_torch.load(oracle.convert_torch(source, {"x": x}, tmp_path / "m.mnn")), x)
    for item in x, torch.randn_like(x):
        assert fast.is_prepared(item)
        assert_matches(fast(item), source(item), 0)


def test_it_needs_no_compiler_and_no_openmp():
    script = (
        "import mnn_torch, mnn_torch.data, torch; from mnn_torch.engines.native.code import compiler;"
        "compiler._OPENMP = ('no_such_function',); torch.set_num_threads(2);"
        "model = mnn_torch.load(mnn_torch.data.UPSCALER); x = model.example_inputs();"
        "fast = mnn_torch.optimize(model); assert fast.is_prepared(*x);"
        "torch.testing.assert_close(fast(*x), model(*x))"
    )
    env = os.environ | {"CXX": "no-such-compiler", "PATH": ""}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_model_that_reads_data_at_once_runs_uncompiled():
    graph = Graph()
    x, shape = graph.input("x", (6,)), graph.input("shape", (2,), dtype=np.int32)
    y = graph.op(OpType.Reshape, Reshape(), x, shape)
    model = mnn_torch.load(
        graph.file(graph.op(OpType.BinaryOp, BinaryOp(op_type=BinaryOpOperation.ADD), y, y))
    )
    x = torch.arange(6.0)
    with pytest.warns(RuntimeWarning, match="depends on its data"):
        fast = mnn_torch.optimize(model, (x, torch.tensor([2, 3])), progress=False)
    assert_matches(fast(x, torch.tensor([3, 2])), 2 * x.view(3, 2), 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_cuda_graph():
    model = mnn_torch.load(data.UPSCALER)
    first, second = torch.rand(2, *model.example_inputs()[0].shape)
    fast = mnn_torch.optimize(copy.deepcopy(model).cuda(), first.cuda())
    assert fast.is_prepared(first.cuda())
    assert_matches([fast(first.cuda()), fast(second.cuda())], [model(first), model(second)], 2e-3)
