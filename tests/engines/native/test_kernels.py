"""Each kind of kernel at sizes that reach its blocking, against torch."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mnn_torch.engines.native.code.target import host
from mnn_torch.engines.native.kernels.product import Product
from mnn_torch.ops.quantized.convolution import Int8Conv2d
from mnn_torch.ops.quantized.rounding import Grid, fake_quantize
from mnn_torch.ops.recurrent import run_cell
from tests.support.checks import assert_matches

from .guards import compile_guarded

SMALL_CACHES = replace(host(), level1=4096, level2=65536)
SPECIAL = [
    0.0,
    -0.0,
    math.nan,
    math.inf,
    -math.inf,
    1e-40,
    1e-30,
    -1e-8,
    0.5,
    1.5,
    -2.5,
    88.5,
    89.0,
    -90.0,
    3e38,
]


def kinds(run):
    return {type(step).__name__ for step in run.schedule.steps}


def agrees(function, *inputs, tolerance=1e-5, target=SMALL_CACHES, threads=2):
    run = compile_guarded(function, inputs, target, threads)
    assert not run.program.foreign
    with torch.no_grad():
        assert_matches(run(*inputs), function(*inputs), tolerance)
    return run


@pytest.mark.parametrize(
    "name",
    [
        *("exp", "expm1", "log", "log1p", "log2", "tanh", "erf", "sigmoid", "sqrt", "rsqrt", "reciprocal"),
        *("relu", "round", "sign", "abs", "floor", "nan_to_num"),
    ],
)
def test_functions_over_their_whole_range(name):
    spread = torch.logspace(-30, 30, 2001)
    x, function = (
        torch.cat([torch.tensor(SPECIAL), torch.linspace(-85, 85, 4001), spread, -spread]),
        getattr(torch, name),
    )
    (actual,) = compile_guarded(function, [x])(x)
    torch.testing.assert_close(
        actual, function(x), rtol=5e-7, atol=6e-7 if name == "erf" else 2e-38, equal_nan=True
    )


@pytest.mark.parametrize(
    "function",
    [
        F.silu,
        F.softplus,
        F.mish,
        F.elu,
        F.hardswish,
        F.relu6,
        F.leaky_relu,
        lambda x: torch.maximum(x, x.flip(0)),
    ],
)
def test_activations_treat_nan_and_infinity_as_torch_does(function):
    x = torch.tensor(SPECIAL[:-1])
    torch.testing.assert_close(compile_guarded(function, [x])(x)[0], function(x), equal_nan=True)


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "layer",
    [nn.Conv2d(6, 9, 3, 2, 1), nn.Conv2d(6, 6, 3, padding=1, groups=6), nn.MaxPool2d(3, 2, 1), nn.Softmax(1)],
    ids=str,
)
def test_a_special_value_spreads_as_far_as_in_torch(layer, special):
    x = torch.randn(1, 6, 9, 8)
    x[0, 2, 4, 0] = special
    agrees(layer, x)


@pytest.mark.parametrize(
    ("shape", "outputs", "padding"),
    [
        ((1, 32, 30, 29), 40, 1),
        ((2, 70, 13, 17), 130, 0),
        ((1, 128, 10, 10), 128, (2, 1)),
        ((1, 24, 41, 50), 24, 1),
    ],
)
@pytest.mark.parametrize("target", [host(), SMALL_CACHES], ids=["host", "small caches"])
def test_winograd(shape, outputs, padding, target):
    layer, x = nn.Conv2d(shape[1], outputs, 3, padding=padding), torch.randn(shape)
    run = agrees(lambda x, y: F.silu(layer(x)) + y, x, torch.randn_like(layer(x)), target=target)
    assert "Winograd" in kinds(run)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 700, 333), (130, 384, 200), (67, 5000, 17), (900, 64, 2)]
)
@pytest.mark.parametrize("threads", [1, 3])
def test_blocked_products(rows, depth, columns, threads):
    layer, other = nn.Linear(depth, columns), torch.randn(2, columns, depth)
    agrees(
        lambda x, y: (layer(x), x @ y.mT, layer.weight @ x.mT),
        torch.randn(2, rows, depth),
        other,
        threads=threads,
    )


def test_long_sums_keep_their_precision():
    x = torch.rand(1, 3, 700, 900) + 100
    for item in x, x.contiguous(memory_format=torch.channels_last):
        (actual,) = compile_guarded(lambda x: x.mean((2, 3)), [item])(item)
        assert_matches(actual, x.double().mean((2, 3)), 1e-6)


@pytest.mark.parametrize("form", ["plain", "causal", "masked", "grouped"])
def test_attention(form):
    query, (key, value) = (
        torch.randn(2, 4, 101, 24),
        torch.randn(2, 2, 2 if form == "grouped" else 4, 101, 24),
    )
    mask = torch.rand(2, 1, 101, 101) > 0.5
    mask[1, 0, 7] = False

    def attend(query, key, value, mask):
        options = {"is_causal": form == "causal", "enable_gqa": form == "grouped"}
        return F.scaled_dot_product_attention(
            query, key, value, mask if form == "masked" else None, **options
        )

    assert "Repeat" in kinds(agrees(attend, query, key, value, mask))


@pytest.mark.parametrize(("layer", "cell", "gates"), [(nn.LSTM, "lstm", "ifco"), (nn.GRU, "gru", "rzc")])
@pytest.mark.parametrize(("batch", "size"), [(1, 20), (3, 200)])
def test_a_recurrence_is_one_native_loop(layer, cell, gates, batch, size):
    source, x = layer(12, size), torch.randn(300, batch, 12)
    state = [None] * (1 + (cell == "lstm"))
    run = compile_guarded(
        lambda x: run_cell(cell, gates, x, list(source.parameters()), state)[0], [x], threads=2
    )
    assert len(run.schedule.steps) < 10
    assert not run.program.foreign
    assert_matches(run(x), source(x)[0], 1e-5)


@pytest.mark.parametrize("vnni", sorted({False, host().vnni}))
def test_int8_is_exact(vnni):
    grids = [Grid(0.03, -20), Grid(0.02, -128), Grid(0.011, 5), Grid(0.04)]
    shapes = [
        ((3, 40, 3, 2, 1), {}),
        ((40, 40, 3, 1, 1), {"groups": 40, "depthwise": True}),
        ((40, 24, 3), {}),
    ]
    layers = nn.Sequential(
        *(
            Int8Conv2d(*args, input_grid=source, output_grid=target, **options)
            for (args, options), source, target in zip(shapes, grids, grids[1:], strict=False)
        )
    )
    x = torch.randn(1, 3, 50, 45)
    run = agrees(
        lambda x: layers(fake_quantize(x, 0.03, -20, -128, 127)),
        x,
        tolerance=0,
        target=replace(SMALL_CACHES, vnni=vnni),
    )
    assert {step.a.dtype for step in run.schedule.steps if isinstance(step, Product)} == {
        torch.uint8 if vnni else torch.float32
    }


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integer_and_gather_chains(dtype):
    table = torch.randn(50, 19)

    def function(a, b):
        places = (a * 3 + b).long() % 50
        return (
            a // b,
            a % b,
            a.div(b, rounding_mode="trunc"),
            (a > b) & (a != 3),
            table[places - 50],
            a.argmax(1),
        )

    a, b = torch.randint(-60, 60, (7, 37)).to(dtype), (torch.randint(-9, 9, (37,)) * 2 + 1).to(dtype)
    agrees(function, a, b, tolerance=0)


def test_a_block_of_a_mobile_network_makes_no_copies():
    convolutions = nn.Conv2d(16, 32, 1), nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.Conv2d(32, 16, 1)
    block = nn.Sequential(
        convolutions[0], nn.BatchNorm2d(32), nn.SiLU(), convolutions[1], nn.ReLU6(True), convolutions[2]
    )
    x = torch.randn(1, 16, 9, 9).contiguous(memory_format=torch.channels_last)
    run = agrees(lambda x: torch.cat([x + block.eval()(x), convolutions[0](x)], 1), x)
    assert [type(step).__name__ for step in run.schedule.steps if step.reads()] == [
        "Product",
        "Reduce",
        "Product",
        "Product",
    ]
