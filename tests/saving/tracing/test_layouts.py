"""Ops give torch's results whatever their input still owes: unpacking, a reshape or a transpose."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from mnn_torch.checking.metrics import relative_error
from tests.saving.tracing.saved import Function, in_mnn, write_unchecked

_VECTOR = torch.linspace(0.5, 2, 6)


def _assigned(x):
    x = x.clone()
    x[:, 1:3] = 7
    x[..., ::2] += 1
    x[:, [0, 4], 1] = x[:, [5, 1], 0]
    return x


FUNCTIONS = {
    "arithmetic": lambda x: (x * x + 1).sqrt() / (x.abs() + 1) - x.exp().log(),
    "constants": lambda x: (2 - x * _VECTOR[:, None, None] + _VECTOR[:, None, None]).relu() / 3,
    "gate": lambda x: x * x.mean((2, 3), keepdim=True).sigmoid() + x.amax(1, keepdim=True),
    "first sample": lambda x: x - x[:1] + x[:, :, :1],
    "comparisons": lambda x: torch.where(x > x.mean(1, keepdim=True), x, -1.0) * (x < -0.1) + (x == x),
    "casts": lambda x: (x * 5).long() // 2 + x.round() + (x > 0).sum(2, keepdim=True),
    "activations": lambda x: (
        F.elu(x) + F.leaky_relu(x) + F.hardswish(x) + F.prelu(x, _VECTOR) + x.clamp(-1, 0.3)
    ),
    "slices": lambda x: x[:, 1:6:2, 1:, :-1],
    "channels": lambda x: torch.cat([x[:, 5:], x * 2, x[:, :3]], 1),
    "rows": lambda x: torch.cat([x[:, :, -1:], x], 2).flip(1, 3).roll(1, 2),
    "batch": lambda x: torch.cat([x, x + 1])[1:],
    "stack": lambda x: torch.stack(x.chunk(2, 1), -1),
    "shuffle": lambda x: x.unflatten(1, (2, 3)).transpose(1, 2).flatten(1, 2),
    "padding": lambda x: F.pad(x, (1, -1, 2, 0, 1, 2), value=3.0),
    "mirror": lambda x: F.pad(F.pad(x, (1, 2, 2, 1), "reflect"), (0, 3, 1, 0), "replicate"),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(-1) + x.cumsum(2),
    "ranking": lambda x: x.argmax(1) + x.topk(2, 1)[1][:, 1] + x.sort(1)[0][:, 0],
    "norms": lambda x: (
        F.group_norm(x, 2, _VECTOR, _VECTOR) + F.batch_norm(x, _VECTOR, _VECTOR) + F.normalize(x)
    ),
    "pools": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True) + F.avg_pool2d(x, 3, 2, 1, True, False),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (2, 3)) + F.adaptive_max_pool2d(x, (2, 3)),
    "resizing": lambda x: F.interpolate(x, scale_factor=2) + F.interpolate(x, scale_factor=2, mode="bicubic"),
    "fraction": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "pixels": lambda x: F.pixel_unshuffle(F.pixel_shuffle(torch.cat([x, x * 2], 1), 2), 2),
    "products": lambda x: (x @ x.mT).tril() @ x + torch.einsum("nchw,c->nhw", x, _VECTOR)[:, None],
    "indices": lambda x: x[:, [4, -1], :, [0, -2]],
    "assignments": _assigned,
    "patches": lambda x: F.unfold(x, 2),
}


class Sources(nn.Module):
    """Each gives (N, 6, H, W)."""

    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(3, 6, 1), nn.Linear(3, 6)

    def packed(self, x):
        return self.conv(x)

    def transposed(self, x):
        return self.conv(x).mT

    def tokens(self, x):
        return self.linear(x.movedim(1, -1)).movedim(-1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "free"), [("packed", False), ("packed", True), ("transposed", False), ("tokens", False)]
)
def test_ops_after_a_layer(source, free, tmp_path):
    torch.manual_seed(0)
    sources = Sources()
    module = Function(lambda x: [f(getattr(sources, source)(x)) for f in FUNCTIONS.values()], sources=sources)
    shapes = (dict.fromkeys((0, 2, 3), Dim.DYNAMIC),) if free else None
    path = write_unchecked(module, tmp_path / "m.mnn", (torch.randn(3, 3, 5, 8),), shapes)
    x = torch.randn(2, 3, 10, 7) if free else torch.randn(3, 3, 5, 8)
    errors = dict(zip(FUNCTIONS, map(relative_error, in_mnn(path, (x,)), module(x)), strict=True))
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
