"""Models saved with ``--saveStaticModel``, against MNN."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.format import read
from mnn_torch.format.schema import OpType, Usage
from mnn_torch.ops import strided
from tests.cases.case import floats
from tests.support import oracle
from tests.support.checks import as_tuple, assert_matches


class CNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 6, 3, padding=1), nn.Conv2d(9, 5, 3, stride=2)
        self.head = nn.Linear(5, 7)

    def forward(self, x):
        y = self.second(torch.cat([self.first(x).relu(), x.flip(3)], 1))
        y = nn.functional.pad(y * y.mean((2, 3), keepdim=True).sigmoid(), (1, 0, 0, 2))
        rows = y.flatten(2).transpose(1, 2)
        attended = (rows @ rows.transpose(1, 2)).softmax(-1) @ rows
        return self.head(attended[:, [3, 0, 1]]).cumsum(1)


MODELS = {
    "cnn": (CNN, (2, 3, 7, 9)),
    "lstm": (lambda: nn.LSTM(5, 6, bidirectional=True), (4, 2, 5)),
}


@pytest.fixture(scope="module", params=MODELS)
def static(request, tmp_path_factory):
    torch.manual_seed(0)
    make, shape = MODELS[request.param]
    source, x, path = make(), torch.tensor(floats(*shape)), tmp_path_factory.mktemp("static") / "model.mnn"
    return source, x, oracle.convert_torch(source, {"x": x}, path, "--saveStaticModel", "--useOriginRNNImpl")


@pytest.mark.slow
def test_matches_mnn(static):
    _, x, path = static
    net = read(path.read_bytes())
    assert net.usage == Usage.INFERENCE_STATIC
    assert {OpType.Raster, OpType.While} <= {op.type for op in net.oplists}
    expected = oracle.run(path, {"x": x})
    assert_matches(mnn_torch.load(path)(x), expected, 1e-5)
    for name, wanted in expected.items():
        assert_matches(mnn_torch.load(path, outputs=[name])(x), wanted, 1e-5)


@pytest.mark.slow
def test_gradient_matches_the_source(static):
    source, x, path = static
    x = x.clone().requires_grad_()
    actual, expected = (
        torch.autograd.grad(as_tuple(f(x))[0].square().sum(), x) for f in (mnn_torch.load(path), source)
    )
    assert_matches(actual, expected, 1e-4)


@pytest.mark.slow
def test_another_shape_is_refused(static):
    _, x, path = static
    with pytest.raises(ValueError, match="static model was saved for"):
        mnn_torch.load(path)(x.transpose(0, 1))


def test_windows_read_and_write_what_their_strides_say():
    generator, x = np.random.default_rng(0), torch.arange(200)
    for _ in range(500):
        sizes, strides = generator.integers(1, 5, 3).tolist(), generator.choice([0, 1, 2, 3, 4, 6, 12], 3)
        strides = (strides * generator.choice([1, 1, -1], 3)).tolist()
        reach = np.array([np.dot(index, strides) for index in itertools.product(*map(range, sizes))])
        offset = int(generator.choice([0, 0, 5]) - reach.min())
        window, count = strided.Window(offset, tuple(sizes), tuple(strides)), int(offset + reach.max() + 1)
        piece = strided.read(x[: count + generator.choice([0, 9])], window)
        assert piece.flatten().tolist() == (reach + offset).tolist()
        assert strided.is_dense(window) == (len(set(reach)) == len(reach) == np.ptp(reach) + 1)
        if strided.tiles([window], count):
            assert strided.join([piece], [window]).tolist() == list(range(count))
