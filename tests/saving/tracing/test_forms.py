"""Traced graphs are made of the ops that MNN runs fast, with nothing between them that is not needed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel

import mnn_torch
from mnn_torch.format import open_model
from tests.saving.tracing.saved import Function, assert_matches, in_mnn, op_types, write_unchecked


@pytest.fixture
def written(tmp_path):
    """Writes a module for the first inputs, compares on all, and gives the file's op types."""

    def write(module, *inputs, shapes=None, tolerance=1e-5):
        path = write_unchecked(module.eval(), tmp_path / "m.mnn", inputs[0], shapes)
        for given in inputs:
            assert_matches(module, path, given, tolerance)
        return op_types(path)

    torch.manual_seed(0)
    return write


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        tensor.data.uniform_(0.5, 2)
    return layer


class Residual(nn.Sequential):
    def forward(self, x):
        return F.relu(super().forward(x) + x)


def test_a_convolutional_network_stays_packed_and_keeps_its_names(written, tmp_path):
    block = Residual(nn.ZeroPad2d((0, 2, 1, 1)), nn.Conv2d(6, 6, 3, groups=6), norm(6), nn.ReLU6())
    up = (
        nn.ConvTranspose2d(6, 5, 2, 2),
        norm(5),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(5, 7),
    )
    module = nn.Sequential(nn.Conv2d(3, 6, 3), norm(6), nn.ReLU(), block, *up)
    assert written(module, (torch.randn(2, 3, 9, 11),)) == {
        "ConvertTensor": 2, "Convolution": 2, "ConvolutionDepthwise": 1, "BinaryOp": 1, "Deconvolution": 1,
        "Pooling": 1, "Reshape": 1,
    }  # fmt: skip
    assert {"0", "3.1", "4", "7", "9"} <= {op.name for op in open_model(tmp_path / "m.mnn").net.oplists}


def test_a_result_with_two_readers_is_computed_once(written):
    conv, after = nn.Conv2d(3, 4, 1), norm(4)
    module = Function(lambda x: (after(y := conv(x)), y.relu()), conv=conv, after=after)
    assert written(module, (torch.randn(1, 3, 4, 5),))["Convolution"] == 1


def test_linear_layers_need_no_conversion_between_them(written):
    module = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 5))
    inputs, shapes = (
        [(3 * torch.randn(*shape, 6),) for shape in ((2, 3), (1, 7))],
        ({0: Dim.AUTO, 1: Dim.AUTO},),
    )
    kinds = written(module, *inputs, shapes=shapes, tolerance=2e-6)  # The tanh formula would miss that.
    assert [kinds[kind] for kind in ("LayerNorm", "Convolution", "UnaryOp", "ConvertTensor")] == [1, 2, 1, 2]


@pytest.mark.parametrize("count", [2**10, 2**16])
def test_exact_gelu_stays_exact(count, tmp_path):
    x = torch.cat([torch.linspace(-9, 9, count - 4), torch.tensor([-1e30, -50, 50, 1e30])])
    (y,) = in_mnn(write_unchecked(nn.GELU(), tmp_path / "m.mnn", (x,)), (x,))
    torch.testing.assert_close(y, F.gelu(x.double()).float(), rtol=3e-7, atol=5e-7)


@pytest.mark.parametrize("reads_all", [False, True])
def test_the_layers_around_a_large_gelu_take_over_its_factors(reads_all, written):
    first, second = nn.Linear(6, 256), nn.Linear(256, 5)

    def forward(x):
        after = F.gelu(before := first(x))
        return second(after), *([before, after] if reads_all else [])

    kinds = written(Function(forward, a=first, b=second), (3 * torch.randn(256, 6),), tolerance=2e-6)
    assert kinds["BinaryOp"] + kinds["UnaryOp"] == (12 if reads_all else 10)


@pytest.mark.parametrize("scale", [lambda x: x * 0.3, lambda x: x / 3])
@pytest.mark.parametrize("reads_both", [False, True])
def test_the_scale_of_attention_goes_into_weights_that_nothing_else_reads(scale, reads_both, written):
    first, second = nn.Linear(6, 8), nn.Linear(6, 8)

    def forward(x):
        q, k = (layer(x).view(2, 5, 2, 4).transpose(1, 2) for layer in (first, second))
        return scale(q @ k.mT).softmax(-1), *([q, k] if reads_both else [])

    kinds = written(Function(forward, a=first, b=second), (torch.randn(2, 5, 6),))
    assert kinds.get("BinaryOp", 0) == reads_both


@pytest.mark.parametrize("hidden", [-1e4, torch.finfo(torch.float32).min, -torch.inf])
@pytest.mark.parametrize("heads_from_layers", [False, True])
@pytest.mark.parametrize("free", [False, True])
def test_a_mask_of_the_keys_goes_into_the_product(hidden, heads_from_layers, free, written):
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(x, mask):
        sides = (first(x), second(x)) if heads_from_layers else (x, x.flip(-1))
        q, k = (y.unflatten(-1, (2, 3)).transpose(1, 2) for y in sides)
        return (q @ k.mT / (2 if heads_from_layers else 1) + mask[:, None, None]).softmax(-1)

    def given(batch, length):
        mask = torch.randn(batch, length).index_fill(1, torch.tensor([1, length - 1]), hidden)
        return torch.randn(batch, length, 6), mask

    shapes = ({0: Dim.AUTO, 1: Dim.AUTO},) * 2 if free else None
    inputs = [given(2, 29), given(3, 5), given(1, 130)][: 3 if free else 1]
    kinds = written(Function(forward, a=first, b=second), *inputs, shapes=shapes)
    assert "BinaryOp" not in kinds


@pytest.mark.parametrize("flips", [(False, False), (True, False), (False, True), (True, True)], ids=str)
@pytest.mark.parametrize(
    ("left", "right", "shift", "folds"),
    [
        ((2, 9, 2), (2, 2, 8), (8,), True),
        ((2, 9, 2), (2, 2, 8), (2, 9, 1), True),
        ((2, 3, 9, 2), (2, 8), (3, 9, 1), True),
        ((9, 2), (2, 8), (1, 8), True),
        ((2, 3, 9, 2), (2, 8), (3, 1, 8), False),
        ((2, 9, 2), (2, 2, 8), (9, 8), False),
        ((2, 9, 2), (2, 2, 8), (2, 1, 1), False),
        ((9, 2), (2, 8), (3, 1, 8), False),
        ((2, 9, 7), (2, 7, 8), (8,), False),
    ],
    ids=str,
)
def test_a_row_or_a_column_is_added_within_a_thin_product(left, right, shift, folds, flips, written):
    def forward(a, b, c):
        return ((a.mT if flips[0] else a) @ (b.mT if flips[1] else b) + c) * 3

    a, b, c = map(torch.randn, (left, right, shift))
    a, b = (x.mT.contiguous() if flip else x for x, flip in zip((a, b), flips, strict=True))
    assert written(Function(forward), (a, b, c))["BinaryOp"] == 2 - folds


@pytest.mark.parametrize("index", [0, 2, -1])
@pytest.mark.parametrize("reads_all", [False, True])
def test_layers_compute_only_the_row_that_is_read(index, reads_all, written, tmp_path):
    layers = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6))

    def forward(x):
        y = x.cumsum(1) * x[:, :1] + x[0]
        y = y + layers(y)
        return y[:, index], *([y] if reads_all else [])

    module, inputs = Function(forward, layers=layers), [(torch.randn(*n, 6),) for n in ((2, 5), (3, 7))]
    written(module, *inputs, shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    saved, rows = mnn_torch.load(tmp_path / "m.mnn", batching="graph"), []
    for layer in (x for x in saved.modules() if isinstance(x, nn.Conv2d | nn.Linear)):
        layer.register_forward_hook(lambda _, x, y: rows.append(len(y)))
    saved(*inputs[1])
    assert rows == [21 if reads_all else 3] * 2


@pytest.mark.parametrize("hidden", [0, 1])
def test_a_mask_that_hides_nothing_is_dropped_at_free_sizes(hidden, written):
    def forward(x):
        visible = (torch.arange(4) >= hidden).expand(x.shape[0], 4)
        return (x + torch.where(visible, 0.0, -1e9)).softmax(-1)

    kinds = written(Function(forward), (torch.randn(2, 4),), (torch.randn(3, 4),), shapes=({0: Dim.AUTO},))
    assert ("BinaryOp" in kinds) == hidden


@pytest.mark.parametrize("channels", [1, 5])
@pytest.mark.parametrize(
    ("settings", "crops"),
    [
        ({"padding": 1}, False),
        ({"padding": (4, 2), "dilation": 2}, False),
        ({"padding": 3}, True),
        ({"padding": 1, "output_padding": 1}, True),
    ],
    ids=str,
)
def test_a_depthwise_deconvolution_crops_for_itself_where_mnn_can(channels, settings, crops, written):
    module = nn.ConvTranspose2d(channels, channels, 3, 2, groups=channels, **settings)
    kinds = written(module, (torch.randn(2, channels, 3, 7),))
    assert (kinds["DeconvolutionDepthwise"], "StridedSlice" in kinds) == (1, crops)


def test_transposes_around_a_linear_layer_cancel(written):
    conv, linear = nn.Conv2d(3, 5, 1), nn.Linear(5, 6)
    module = Function(
        lambda x: linear(conv(x).permute(0, 2, 3, 1)).tanh().permute(0, 3, 1, 2), a=conv, b=linear
    )
    assert written(module, (torch.randn(2, 3, 4, 7),)) == {"ConvertTensor": 2, "Convolution": 2, "UnaryOp": 1}


def test_weights_that_many_calls_share_are_stored_once(written, tmp_path):
    layer = nn.Linear(64, 64)
    written(nn.Sequential(*[layer, nn.Tanh()] * 6), (torch.randn(2, 64),))
    assert (tmp_path / "m.mnn").stat().st_size < 1.3 * layer.weight.nbytes


def test_a_written_out_rms_norm_becomes_one_op(written):
    weight = nn.Parameter(torch.rand(6))
    module = Function(
        lambda x: weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)), weight=weight
    )
    assert written(module, (torch.randn(2, 3, 6),)) == {"LayerNorm": 1}


def _attention(**options):
    return Function(lambda q, k, v, *mask: F.scaled_dot_product_attention(q, k, v, *mask, **options))


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.7}, {"enable_gqa": True}], ids=str)
def test_one_sample_gets_mnns_attention(options, written):
    heads = (4, 2, 2) if options.get("enable_gqa") else (3, 3, 3)
    inputs = [tuple(torch.randn(1, n, length, 6) for n in heads) for length in (5, 1, 150)]
    shapes = ({2: Dim("length")},) * 3
    assert written(_attention(**options), *inputs, shapes=shapes)["Attention"] == 1
    with sdpa_kernel(SDPBackend.MATH):
        assert "Attention" not in written(_attention(**options), *inputs, shapes=shapes)


@pytest.mark.parametrize(("batch", "length"), [(1, 130), (2, 9)])
def test_heads_are_laid_out_by_unpacking_alone(batch, length, written):
    layers = {name: nn.Linear(16, 16) for name in "qkvo"}

    def forward(x, mask):
        q, k, v = (layers[name](x).view(batch, length, 4, 4).transpose(1, 2) for name in "qkv")
        y = F.scaled_dot_product_attention(q, k, v, mask)
        return layers["o"](y.transpose(1, 2).reshape(x.shape))

    inputs = torch.randn(batch, length, 16), torch.rand(batch, 1, 1, length) > 0.3
    kinds = written(Function(forward, **layers), inputs)
    assert (kinds["Permute"], kinds["MatMul"]) == (2, 2)  # Of the input and of the output.


@pytest.mark.parametrize("batch", [1, 2])
def test_a_query_that_sees_nothing_gives_zeros(batch, written):
    mask = torch.ones(70, 70, dtype=torch.bool).tril(-2).expand(batch, 1, -1, -1)
    for given in (mask, mask.flip(-1), mask.float().log()):
        written(_attention(), (*torch.randn(3, batch, 2, 70, 4), given))


@pytest.mark.parametrize(
    ("kind", "op"),
    [(nn.LSTM, "LSTM"), (nn.GRU, "RNNSequenceGRU"), (nn.RNN, "RNN")],
    ids=["lstm", "gru", "rnn"],
)
@pytest.mark.parametrize(
    "options", [{"bias": False}, {"bidirectional": True, "num_layers": 2}], ids=["plain", "deep"]
)
def test_recurrent_layers_take_any_length(kind, op, options, written):
    inputs, shapes = [(torch.randn(*shape, 5),) for shape in ((2, 4), (3, 9))], ({0: Dim.AUTO, 1: Dim.AUTO},)
    kinds = written(kind(5, 3, batch_first=True, **options), *inputs, shapes=shapes)
    assert kinds[op] == (4 if "num_layers" in options else 1)


def test_torchs_transformer(written):
    module = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    written(module, *[(torch.randn(1, 5, 8), torch.randn(1, 3, 8)) for _ in range(2)])


def test_cond_becomes_if(written):
    layer = nn.Linear(4, 4)
    module = Function(
        lambda x: torch.cond(x.sum() > 0, lambda x: layer(x), lambda x: x * x.shape[0], (x,)), a=layer
    )
    inputs = (torch.rand(2, 4),), (-torch.rand(3, 4),), (torch.rand(5, 4),)
    assert written(module, *inputs, shapes=({0: Dim.AUTO},))["If"] == 1


def test_while_loop_becomes_while(written):
    layer = nn.Linear(4, 4)

    def forward(x, limit):
        def body(i, y):
            return i + 1, layer(y).tanh() + x

        return torch.while_loop(lambda i, y: i < limit, body, (torch.tensor(0), x.clone()))

    inputs = [(torch.randn(2, 4), torch.tensor(steps)) for steps in (3, 0, 7)]
    assert written(Function(forward, layer=layer), *inputs)["While"] == 1


def test_sizes_that_depend_on_data(written):
    def forward(x, n):
        kept = x[x[:, 0] > 0]
        y = x.clone()
        y[x[:, 1] > 0] = x[x[:, 1] > 0] * 2
        return kept * kept.shape[0], y, torch.arange(n.item())

    written(Function(forward), *[(torch.randn(9, 3), torch.tensor(n)) for n in (3, 5)])
