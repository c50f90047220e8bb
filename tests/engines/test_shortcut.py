"""The passes and the shortcut: less work for the same results, which nobody watching can tell."""

import copy
import functools
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mnn_torch
from mnn_torch.format.schema import DataFormat, OpType, Reshape, TensorConvertInfo
from tests.cases.case import floats
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.grow = nn.Conv2d(3, 6, 3), nn.Conv2d(6, 10, 1)
        self.gate, self.wide = nn.Conv2d(10, 10, 1), nn.Conv2d(10, 256, 3, 2, 1)

    def forward(self, x):
        x = self.first(F.pad(x, (1, 1, 2, 2))).relu()
        x = (self.grow(x) + F.pad(x, (0, 0, 0, 0, 0, 4))).relu()
        x = F.leaky_relu(self.gate(x.mean((2, 3), keepdim=True)) + x, 0.1)
        n, _, h, w = x.shape
        return self.wide(x.view(n, 2, 5, h, w).transpose(1, 2).reshape(n, 10, h, w)).tanh()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(12, 36)

    def forward(self, x, mask):
        q, k, v = (y.reshape(x.shape[0], -1, 3, 4).transpose(1, 2) for y in self.mix(x).split(12, -1))
        return (q @ k.transpose(2, 3) / 2 + mask).softmax(-1) @ v


@pytest.fixture(scope="module")
def residual(tmp_path_factory):
    torch.manual_seed(0)
    source, path = Residual(), tmp_path_factory.mktemp("residual") / "m.mnn"
    free = {"x": {0: "n", 2: "h", 3: "w"}}
    return source, oracle.convert_torch(source, {"x": torch.rand(1, 3, 9, 8)}, path, dynamic_axes=free)


def dispatched(function, *inputs):
    with torch.profiler.profile() as profile:
        function(*inputs)
    return {event.name.removeprefix("aten::") for event in profile.events()}


@pytest.mark.parametrize("shape", [(1, 3, 9, 8), (1, 3, 7, 5), (3, 3, 6, 11)], ids=str)
def test_results_and_gradients_are_the_source_networks(residual, shape):
    source, path = residual
    model, x = mnn_torch.load(path), torch.randn(shape, requires_grad=True)
    before = x.detach().clone()
    with torch.no_grad():
        assert_matches(model(x), source(x), 1e-5)
    assert_matches(model(x), source(x), 1e-5)
    assert torch.equal(x, before)
    actual, expected = (
        torch.autograd.grad(m(x).square().sum(), [x, *m.parameters()]) for m in (model, source)
    )
    assert_matches(actual, expected, 1e-4)


def test_it_works_in_place_and_keeps_its_weights_contiguous(residual):
    model = mnn_torch.load(residual[1])
    calls = dispatched(model, torch.rand(1, 3, 9, 8))
    assert {"relu_", "tanh_", "channel_shuffle"} <= calls
    assert not {"relu", "tanh"} & calls
    assert all(weight.is_contiguous() for weight in model.parameters())


@pytest.mark.parametrize("how", ["hook", "global hook", "forward", "class", "wrapper"])
def test_whoever_watches_a_layer_sees_its_own_result(residual, how):
    source, path = residual
    model, x, seen = mnn_torch.load(path), torch.randn(1, 3, 9, 8), []
    model(x)
    name, layer = next((name, m) for name, m in model.named_children() if isinstance(m, nn.Conv2d))

    original = copy.deepcopy(layer)

    def watched(x):
        seen.append(original.forward(x))
        return seen[-1]

    def hook(module, _, y):
        seen.extend([y] if module is layer else [])

    handle = None
    if how == "hook":
        layer._forward_hooks = OrderedDict()  # A common way to clear them.
        handle = layer.register_forward_hook(hook)
    elif how == "global hook":
        handle = nn.modules.module.register_module_forward_hook(hook)
    elif how == "forward":
        layer.forward = watched
    elif how == "class":
        layer.__class__ = type("Watched", (nn.Conv2d,), {"forward": staticmethod(watched)})
    else:
        setattr(model, name, type("Wrapper", (nn.Module,), {"forward": staticmethod(watched)})())
    try:
        result = model(x)
    finally:
        if handle:
            handle.remove()
    assert_matches(result, source(x), 1e-5)
    assert_matches(seen, source.first(F.pad(x, (1, 1, 2, 2))), 1e-5)
    assert seen[0].is_contiguous()


@pytest.mark.parametrize(
    ("owner", "name", "count"),
    [(nn.Conv2d, "forward", 4), (nn.Conv2d, "_conv_forward", 4), (F, "conv2d", 4), (nn.ReLU, "forward", 2)],
)
@pytest.mark.parametrize("called_before", [False, True])
def test_patched_code_runs(residual, monkeypatch, owner, name, count, called_before):
    model, x, calls = mnn_torch.load(residual[1]), torch.randn(1, 3, 9, 8), []
    original = getattr(owner, name)
    if called_before:
        model(x)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, functools.wraps(original)(lambda *x: calls.append(x) or original(*x)))
        model(x)
    assert len(calls) == count
    assert "relu_" in dispatched(model, x)


@pytest.mark.parametrize("name", ["forward", "_conv_forward", "_compiled_call_impl"])
def test_code_set_on_one_layer_runs(residual, name):
    model, x, calls = mnn_torch.load(residual[1]), torch.randn(1, 3, 9, 8), []
    model(x)
    layer = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    original = getattr(layer, name) or layer.forward
    setattr(layer, name, lambda *x: calls.append(x) or original(*x))
    model(x)
    assert len(calls) == 1


def test_a_function_mode_sees_the_graphs_calls(residual):
    seen = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    model, x = mnn_torch.load(residual[1]), torch.randn(1, 3, 9, 8)
    model(x)
    with Recorder():
        model(x)
    assert (seen.count(torch.conv2d), seen.count(F.relu)) == (4, 2)


def test_an_activations_new_setting_counts(tmp_path):
    x, source = torch.randn(1, 4, 5, 6), nn.Sequential(nn.Conv2d(4, 4, 3), nn.LeakyReLU(0.1))
    model = mnn_torch.load(oracle.convert_torch(source, {"x": x}, tmp_path / "m.mnn"))
    model(x)
    (activation,) = (layer for layer in model.children() if isinstance(layer, nn.LeakyReLU))
    activation.negative_slope = source[1].negative_slope = 0.5
    assert_matches(model(x), source(x), 1e-5)


@pytest.mark.parametrize("viewed", ["input", "output"])
def test_autograd_learns_of_an_edit_through_an_output_that_is_a_view(viewed):
    graph = Graph()
    base = graph.input("x", (2, 3))
    base = base if viewed == "input" else graph.op(OpType.TanH, None, base)
    model = mnn_torch.load(graph.file(base, graph.op(OpType.Reshape, Reshape(dims=(6,)), base)))
    x, weight = torch.rand(2, 3), torch.ones(3, requires_grad=True)
    with torch.no_grad():
        y, view = model(x)
    loss = (weight * (x if viewed == "input" else y)).sum()
    view.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("hooked", [False, True])
def test_an_error_names_its_layer(hooked):
    graph = Graph()
    y = graph.op(OpType.TanH, None, graph.input("x", (2, -1)))
    model = mnn_torch.load(graph.file(graph.op(OpType.Reshape, Reshape(dims=(-1, 4)), y, name="head/view")))
    if hooked:
        next(model.children()).register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match=r"^Reshape layer 'head/view': shape"):
        model(torch.rand(2, 3))
    with pytest.raises(mnn_torch.InputError, match=r"does not run on \[3, 3\] \(Reshape layer 'head/view': "):
        model(torch.rand(3, 3))


def test_a_layer_replaced_by_identity_leaves_the_input_alone(tmp_path):
    x = torch.randn(1, 4, 5, 6)
    source = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU())
    model, before = mnn_torch.load(oracle.convert_torch(source, {"x": x}, tmp_path / "m.mnn")), x.clone()
    model(x)
    setattr(model, next(name for name, _ in model.named_children()), nn.Identity())
    assert_matches(model(x), before.relu(), 0)
    assert torch.equal(x, before)


def test_layout_pairs_cancel():
    graph = Graph()
    y = graph.input("x", (2, 3, 4, 5), "NHWC")
    for source, dest in (DataFormat.NHWC, DataFormat.NC4HW4), (DataFormat.NC4HW4, DataFormat.NHWC):
        y = graph.op(OpType.ConvertTensor, TensorConvertInfo(source=source, dest=dest), y)
    file, x = graph.file(graph.op(OpType.TanH, None, y)), floats(2, 3, 4, 5)
    model = mnn_torch.load(file)
    assert "permute" not in dispatched(model, torch.tensor(x))
    assert_matches(model(torch.tensor(x)), oracle.run(file, {"x": x}), 1e-4)


def test_padding_moves_into_the_convolution_and_the_model_still_saves(tmp_path):
    source, x = (
        nn.Sequential(nn.ZeroPad2d((1, 1, 2, 2)), nn.Conv2d(3, 4, 3, padding=1)),
        torch.rand(1, 3, 5, 6),
    )
    path = oracle.convert_torch(source, {"x": x}, tmp_path / "m.mnn", "--optimizeLevel", "0")
    model = mnn_torch.load(path)
    assert [layer.padding for layer in model.children()] == [(3, 2)]
    mnn_torch.save(model, tmp_path / "saved.mnn")
    assert_matches(model(x), oracle.run(tmp_path / "saved.mnn", {"x": x}), 1e-5)


def test_attention_is_one_kernel_without_gradients(tmp_path):
    source, inputs = Attention(), {"x": torch.randn(2, 5, 12), "mask": torch.randn(2, 1, 1, 5)}
    free = {"x": {0: "n", 1: "length"}, "mask": {0: "n", 3: "length"}}
    model = mnn_torch.load(oracle.convert_torch(source, inputs, tmp_path / "m.mnn", dynamic_axes=free))
    for given in inputs.values(), (torch.randn(3, 7, 12), torch.randn(3, 1, 1, 7)):
        assert_matches(model(*given), source(*given), 1e-5)
        with torch.no_grad():
            assert "scaled_dot_product_attention" in dispatched(model, *given)
            assert_matches(model(*given), source(*given), 1e-5)
