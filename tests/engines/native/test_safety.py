"""No access leaves its buffer, and what the native code cannot do goes back to torch."""

import math

import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.engines import native
from mnn_torch.engines.native.code.memory import Buffer, Kernel, OutOfBounds
from mnn_torch.engines.native.code.target import host
from mnn_torch.engines.native.code.vectors import Vector
from mnn_torch.engines.native.lowerings import convolution
from mnn_torch.engines.native.plan.views import View
from mnn_torch.ops.quantized.convolution import Int8Conv2d
from mnn_torch.ops.quantized.rounding import Grid, fake_quantize
from tests.support.checks import assert_matches

from .guards import compile_guarded


@pytest.mark.parametrize(("size", "shift", "fits"), [(160, 0, True), (159, 0, False), (160, -1, False)])
def test_an_access_is_proved_over_its_whole_loop(size, shift, fits):
    k, buffer = Kernel(host(), 2), Buffer(size)
    accesses = [
        lambda i: k.load(buffer, i, range(4)),
        lambda i: k.store(Vector.full(k, 1.0), buffer, i, range(4)),
        lambda i: k.repeat(buffer, i, 4),
        lambda i: k.gather(buffer, i, [0, 1], [(Vector.full(k, 0, torch.int32), 2, 2)]),
    ]
    with k.grid([5, 8]) as (row, column):
        for access in accesses:
            if fits:
                access(row * 32 + column * 4 + shift)
            else:
                with pytest.raises(OutOfBounds):
                    access(row * 32 + column * 4 + shift)


def test_a_faulty_plan_is_refused_before_it_runs(monkeypatch):
    monkeypatch.setattr(convolution, "padded", lambda plan, x, *_: x)
    layer, x = nn.Conv2d(2, 2, 3, padding=1), torch.rand(1, 2, 5, 5)
    with pytest.warns(RuntimeWarning, match="a kernel would reach"):
        assert_matches(mnn_torch.optimize(layer, x, progress=False)(x), layer(x), 0)


def test_a_tensor_past_the_limit_is_refused():
    with pytest.raises(native.Unsupported, match="past the limit"):
        View.new([2**16, 2**15])


@pytest.mark.parametrize("bad", [9, -1, 2**32 + 1, -(2**40)])
@pytest.mark.parametrize("width", [1, 40])
def test_a_bad_index_raises_as_in_torch(bad, width):
    table, good = nn.Embedding(9, width), torch.arange(9).repeat(3)
    fast, wrong = mnn_torch.optimize(table, good, progress=False), torch.where(good == 4, bad, good)
    assert compile_guarded(table, [good])(wrong) is None
    with pytest.raises(IndexError):
        fast(wrong)
    assert_matches(fast(good), table(good), 0)


def test_a_division_that_would_trap_is_left_to_torch():
    a, b = torch.tensor([7, -(2**31)], dtype=torch.int32), torch.tensor([2, 1], dtype=torch.int32)
    run = compile_guarded(torch.floor_divide, [a, b])
    assert (run(a, b - 1), run(a, -b)) == (None, None)
    assert_matches(run(a, b), a // b, 0)


class Int8(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Int8Conv2d(32, 32, 3, input_grid=Grid(0.03), output_grid=Grid(0.02))

    def forward(self, x):
        return self.layer(fake_quantize(x, 0.03, 0, -128, 127))


@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("make", [lambda: nn.Conv2d(32, 32, 3, padding=1), Int8], ids=["winograd", "int8"])
def test_kernels_that_cannot_hold_a_special_value_still_give_torchs_result(make, special):
    layer, x = make(), torch.randn(1, 32, 24, 24)
    fast = mnn_torch.optimize(layer, x, progress=False)
    x[0, 5, 11, 23] = special
    assert_matches(fast(x), layer(x), 1e-5)


def test_results_alias_nothing():
    constant = torch.ones(3)
    run = native.build(lambda x: [x, x[1:], constant, y := x + 1, y], [torch.zeros(4)])
    x = torch.arange(4.0)
    first = run(x)
    for y in run(x):
        y.fill_(-5)
    assert_matches(first, [torch.arange(4.0), torch.arange(1.0, 4), torch.ones(3), x + 1, x + 1], 0)
    assert_matches(run(x), first, 0)
