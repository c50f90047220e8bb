"""Functions as people write them: with ops in place, aliases, and ops that only torch has."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mnn_torch.engines import native
from mnn_torch.engines.watcher import Untraceable
from tests.support.checks import assert_matches

from .guards import compile_guarded

STATE = torch.zeros(4, 6)


def through_an_alias(x):
    y = x + 1
    row = y[1]
    y.mul_(2)
    return row + 1, y.t()


def into_a_slice(x):
    y = x * 2
    before = y + 0
    y[1:, ::2] = x[:3, :3].sigmoid()
    y[0].add_(y[2])
    return y, before


def into_a_constant(x):
    y = torch.ones(4, 6)
    early = x * y
    y[2:] += x[:2]
    return early, y


def a_constant_that_changes(x):
    y = torch.arange(6.0)
    early = x * y
    return early, x * y.add_(1)


def with_out(x):
    y = torch.empty(4, 6)
    torch.add(x, 1, out=y)
    return y.unsqueeze_(0).transpose_(1, 2) * 2


def odd_views(x):
    y = x.t() * 3
    return y.diagonal() + 1, y.as_strided((2, 2), (3, 2), 1) + 1, (x + 1).view(torch.int32) & 255


def only_in_torch(x):
    spectrum = torch.fft.rfft(x.relu() + 1)
    return torch.view_as_real(spectrum) * 2, spectrum.abs(), x.sort(1).indices + 1, x.half().cumsum(0).float()


def with_places(x):
    return *F.max_pool2d(x[None, None], 2, return_indices=True), x.var(1), x.new_zeros(2), x[:0] + 1


def masked(x):
    y = x.clone()
    y[x > 0] = 2
    return y.masked_fill_(x < -1, 5), x[torch.tensor([True, False, True, True])]


@pytest.mark.parametrize(
    "function",
    [
        through_an_alias,
        into_a_slice,
        into_a_constant,
        a_constant_that_changes,
        with_out,
        odd_views,
        only_in_torch,
        with_places,
        masked,
    ],
)
def test_other_data_gives_torchs_result(function):
    first, second = torch.randn(2, 4, 6)
    assert_matches(compile_guarded(function, [first])(second), function(second), 1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(8, 5, bidirectional=True),
        lambda: nn.LSTM(8, 5, 2),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        lambda: nn.Sequential(
            nn.InstanceNorm1d(4, affine=True), nn.RMSNorm(8), nn.GLU(), nn.AdaptiveAvgPool1d(2)
        ),
    ],
)
def test_stock_layers(make):
    layer, (first, second) = make().eval(), torch.randn(2, 3, 4, 8)
    with torch.no_grad():
        expected = layer(second)
    assert_matches(
        compile_guarded(layer, [first])(second)[0],
        expected[0] if isinstance(expected, tuple) else expected,
        1e-5,
    )


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "its data"),
        (lambda x: x * x.tolist()[0][0], "its data"),
        (lambda x: torch.from_numpy(x.numpy() + 1), "its data"),
        (lambda x: torch.tensor([x[0, 0], 1.0]), "its data"),
        (lambda x: x[x > 0], "its data"),
        (lambda x: x if x.sum() > 0 else -x, "its data"),
        (lambda x: x + torch.rand(1), "random"),
        (lambda x: x.relu_(), "changes its inputs"),
        (lambda x: x + STATE.add_(1), "its own state"),
    ],
)
def test_what_cannot_be_replayed_is_refused(function, reason):
    with pytest.raises(Untraceable, match=reason):
        native.build(lambda x: [function(x)], [torch.randn(4, 6)])
