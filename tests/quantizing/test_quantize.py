"""Quantised files in the real MNN, against the torch networks that they came from."""

import copy
import pickle
import runpy
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import mnn_torch
from mnn_torch import MNNError, quantize
from mnn_torch.engines.eager import forms
from mnn_torch.format import read, write
from mnn_torch.format.schema import Convolution2D, OpType
from mnn_torch.format.weights import conv_codes, storage
from mnn_torch.quantizing import fitting, report
from tests.importer.quantized import networks as mnn_tools
from tests.support import oracle

from .networks import Mobile, Sequence, Shuffled, Traps, distance, in_mnn, in_torch, pictures

DATA, TEST = pictures(32), pictures(4, seed=1)
FOUR_BITS = {"weights": 4, "activations": None}


def saved(model, folder, **options):
    result = quantize(model, DATA.split(8), progress=False, **options)
    outcome = mnn_torch.save(result, path := folder / "small.mnn")
    assert not outcome.rounded
    assert outcome.size == report(result).size
    return result, path


def layers_of(path):
    return [op for op in read(path.read_bytes()).oplists if isinstance(op.main, Convolution2D)]


@pytest.mark.parametrize("kind", [Mobile, Traps, Shuffled, Sequence, mnn_tools.Network])
@pytest.mark.parametrize("traced", [False, True], ids=["converted", "traced"])
def test_int8_is_what_mnn_computes_and_near_the_network(kind, traced, converted, tmp_path):
    network, source = converted(kind)
    model, path = saved(network if traced else mnn_torch.load(source), tmp_path)
    actual = in_mnn(path, model, TEST)
    assert distance(actual, in_torch(model, TEST)) < 2e-3  # A float op's last bit can move a rounding.
    assert distance(actual, in_torch(network, TEST)) < (0.15 if kind is Traps else 0.06)
    grouped = {"grouped", "multiplied"}  # The converter splits these, and the tracer keeps them whole.
    assert {x.storage for x in report(model).layers if x.name not in grouped} == {"int8"}


@pytest.mark.parametrize(("kind", "bits", "block"), [(Shuffled, 2, None), (Sequence, 3, 16), (Mobile, 7, 32)])
def test_weights_alone_are_what_mnn_computes(kind, bits, block, converted, tmp_path):
    model, path = saved(
        mnn_torch.load(converted(kind)[1]), tmp_path, weights=bits, activations=None, block=block
    )
    assert distance(in_mnn(path, model, TEST), in_torch(model, TEST)) < 1e-5
    assert {storage(op) for op in layers_of(path)} == {f"int{bits}"}
    if kind is Sequence:
        runs = {conv_codes(op.main).q.size // conv_codes(op.main).scale.size for op in layers_of(path)}
        assert runs == {12, 16}


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.last = nn.Linear(6, 8), nn.Linear(6, 8), nn.Linear(20, 4)

    def forward(self, x, mask):
        q, k = (layer(x).unflatten(-1, (2, 4)).transpose(1, 2) for layer in (self.query, self.key))
        return self.last((q @ k.mT + mask[:, None, None]).softmax(-1))


def test_a_mask_that_is_joined_to_an_int8_layer_stays_in_float(tmp_path):
    torch.manual_seed(0)
    network = Masked().eval()
    *data, (x, mask) = [(torch.randn(1, 20, 6), -1e30 * (torch.rand(1, 20) < 0.5)) for _ in range(33)]
    model = quantize(network, data, progress=False)
    mnn_torch.save(model, path := tmp_path / "m.mnn")
    assert OpType.Concat in {op.type for op in read(path.read_bytes()).oplists}
    (y,) = oracle.run(path, {"x": x, "mask": mask}).values()
    assert distance([torch.from_numpy(y)], [network(x, mask).detach()]) < 0.02


class FirstToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(8, 1024)

    def forward(self, x):
        return self.wide(x).sin().cumsum(1)[:, 0]  # The sum keeps save from dropping the other tokens.


def test_a_range_fits_the_one_token_in_many_that_matters(tmp_path):
    torch.manual_seed(0)
    network, (data, test) = FirstToken().eval(), torch.randn(12, 1000, 8).split(8)
    model = quantize(network, data.split(1), progress=False)
    mnn_torch.save(model, path := tmp_path / "m.mnn")
    assert distance(in_mnn(path, model, test), in_torch(network, test)) < 0.05


def test_wide_filters_are_fitted_in_parts(converted, monkeypatch, tmp_path):
    network, source = converted(Mobile)
    monkeypatch.setattr(fitting, "_WIDEST", 50)
    model, path = saved(mnn_torch.load(source), tmp_path, **FOUR_BITS)
    mnn_torch.save(mnn_torch.load(source), plain := tmp_path / "plain.mnn", weights=4)
    errors = [distance(in_mnn(file, model, TEST), in_torch(network, TEST)) for file in (path, plain)]
    assert errors[0] < errors[1] / 2


def test_half_the_error_of_mnns_tools(converted, tmp_path):
    network, source = converted(Mobile)
    data, test = (x.clamp(-1, 1) for x in (DATA, pictures(16, seed=1)))
    model = mnn_torch.load(source)

    def error(path):
        return distance(in_mnn(path, mnn_torch.load(path), test), in_torch(network, test))

    def ours(**options):
        mnn_torch.save(quantize(model, data, progress=False, **options), path := tmp_path / "ours.mnn")
        return error(path)

    assert ours() < error(mnn_tools.quantize(network, tmp_path, 12, "KL", data.numpy())) / 2
    hqq = error(
        oracle.convert(source, tmp_path / "hqq.mnn", "--weightQuantBits", "4", "--hqq", framework="MNN")
    )
    assert ours(**FOUR_BITS) < hqq / 2


def test_an_old_file_that_counts_no_inputs_and_works_in_place(converted, tmp_path):
    network, source = converted(Mobile)
    net = read(source.read_bytes())
    first = next(i for i, op in enumerate(net.oplists) if op.type == OpType.Convolution)
    for op in net.oplists:
        if op.type == OpType.Convolution:
            op.main.common.input_count = 0
    stem = net.oplists[first]
    stem.main.common.relu = False
    relu = type(stem)(stem.output_indexes, None, "in_place", stem.output_indexes, OpType.ReLU)
    net.oplists.insert(first + 1, relu)
    model, path = saved(mnn_torch.load(write(net)), tmp_path)
    assert distance(in_mnn(path, model, TEST), in_torch(network, TEST)) < 0.06


def test_the_original_is_left_alone_and_the_result_repeats(converted):
    network = copy.deepcopy(converted(Mobile)[0]).train()
    before, state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        first = quantize(network, DATA, progress=False)
    second = quantize(network, iter(np.split(DATA.numpy(), 8)), progress=False)
    assert network.training
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert isinstance(first, mnn_torch.Model)
    first(TEST).sum().backward()
    assert all(x.grad.any() for x in first.parameters())


@pytest.mark.parametrize("options", [{}, FOUR_BITS], ids=["int8", "4-bit"])
def test_copies_and_pickles_keep_the_result_and_the_report(options, converted):
    model = quantize(mnn_torch.load(converted(Mobile)[1]), DATA, progress=False, **options)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(TEST), model(TEST))
        assert report(other) == report(model)


def test_source_holds_the_rounded_weights(converted, tmp_path):
    model, path = saved(mnn_torch.load(converted(Mobile)[1]), tmp_path, **FOUR_BITS)
    net = runpy.run_path(str(mnn_torch.to_source(model, tmp_path)))["Net"]()
    net.load_state_dict(safetensors.torch.load_file(tmp_path / "weights.safetensors"))
    assert distance(in_torch(net, TEST), in_mnn(path, model, TEST)) < 1e-5


def test_a_plain_int8_call_rounds_once_and_follows_edits(converted, monkeypatch):
    model = quantize(mnn_torch.load(converted(Mobile)[1]), DATA, progress=False)
    layer = next(x for x in model.children() if isinstance(x, nn.Conv2d))
    calls, fake_quantize = [], forms.fake_quantize
    monkeypatch.setattr(forms, "fake_quantize", lambda *args: calls.append(1) or fake_quantize(*args))
    with torch.no_grad():
        assert torch.equal(model(TEST), model.run_graph(TEST))
        assert not calls
        layer.weight.data *= 0.7
        layer.output_grid = replace(layer.output_grid, scale=layer.output_grid.scale * 1.3)
        assert torch.equal(model(TEST), model.run_graph(TEST))
        assert len(calls) == 1


def test_layers_take_their_own_bits(converted, tmp_path):
    network, source = converted(Mobile)
    model = mnn_torch.load(source)
    names = [name for name, layer in model.named_children() if isinstance(layer, nn.Conv2d)]
    _, path = saved(model, tmp_path, layers={names[0]: 8, names[2]: None}, **FOUR_BITS)
    assert [storage(op) for op in layers_of(path)] == ["int8", "int4", "float32", "int4", "int4"]
    result, path = saved(model, tmp_path, layers={names[2]: None})
    assert [x.storage for x in report(result).layers] == ["int8", "int8", "float32", "int8", "int8"]
    assert distance(in_mnn(path, result, TEST), in_torch(network, TEST)) < 0.06


def test_a_size_or_an_error_decides_which_layers_stay_wider(converted, tmp_path):
    network, source = converted(Mobile)
    model, options = mnn_torch.load(source), {"weights": 3, "activations": None}

    def measured(**limits):
        result, path = saved(model, tmp_path, **options, **limits)
        error = distance(in_mnn(path, result, TEST), in_torch(network, TEST))
        return path.stat().st_size, error, {storage(op) for op in layers_of(path)}

    size, error, _ = measured()
    larger, smaller, kinds = measured(max_size=size + 500)
    assert size + 300 < larger <= size + 500
    assert smaller < 0.6 * error
    assert len(kinds) > 1
    larger, smaller, _ = measured(max_error=error / 4)
    assert smaller < error / 3
    assert larger < 1.5 * size
    with pytest.raises(MNNError, match=f"at least {size:,} bytes"):
        measured(max_size=size - 1)
    with pytest.raises(MNNError, match="was not reached"):
        measured(max_size=size + 100, max_error=error / 100)


def test_an_error_that_int8_cannot_meet_leaves_layers_in_float(converted, tmp_path):
    network, source = converted(Shuffled)
    model = mnn_torch.load(source)
    wanted = report(quantize(model, DATA, progress=False)).error / 2
    result, path = saved(model, tmp_path, max_error=wanted)
    assert {layer.storage for layer in report(result).layers} == {"int8", "float32"}
    assert distance(in_mnn(path, result, TEST), in_torch(network, TEST)) < 1.5 * wanted


def test_the_report_finds_the_layer_that_was_hurt(converted, tmp_path):
    network, source = converted(Mobile)
    model = mnn_torch.load(source)
    hurt = layers_of(source)[3].name
    result, path = saved(model, tmp_path, weights=8, activations=None, layers={hurt: 2})
    found, error = report(result), distance(in_mnn(path, result, TEST), in_torch(network, TEST))
    assert (found.given, found.fitted, found.held_out) == (32, 28, 4)
    assert found.worst(1)[0].name == hurt
    assert [x.name for x in found.layers] == [op.name for op in layers_of(source)]
    assert found.error == pytest.approx(error, rel=0.3)
    assert error / 2 < found.worst(1)[0].error < 2 * error  # An estimate, before later layers make up for it.
    assert hurt in str(found).splitlines()[5]
    assert hurt in found._repr_html_()
    assert len(found.plot().axes[0].patches) == 5
    with pytest.raises(TypeError, match="only a model that"):
        report(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": 4}, "pass activations=None"),
        ({"weights": 1, "activations": None}, "2 to 8 bits, got 1"),
        ({"activations": 16}, "8 or None"),
        ({"block": 24, "activations": None}, "multiple of 16"),
        ({"layers": {"tail": 8}}, "no convolution or linear layer is named 'tail'"),
        ({"max_error": 0}, "max_error must be positive"),
    ],
)
def test_wrong_settings_are_refused(options, message, converted):
    with pytest.raises(ValueError, match=message):
        quantize(mnn_torch.load(converted(Mobile)[1]), DATA, progress=False, **options)


def test_models_with_nothing_to_quantise_are_refused(converted):
    with pytest.raises(MNNError, match="no convolution or linear layer"):
        quantize(nn.Tanh(), DATA, progress=False)
    with pytest.raises(MNNError, match="already computes in int8"):
        quantize(quantize(mnn_torch.load(converted(Mobile)[1]), DATA, progress=False), DATA)
