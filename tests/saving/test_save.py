"""A saved file computes what the module does, in the storage that was asked for."""

import copy
import pickle
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import mnn_torch
from mnn_torch import cli
from mnn_torch.format import open_model
from mnn_torch.format.weights import storage
from mnn_torch.saving import packing
from tests.importer.test_corpus import READS_STALE_MEMORY
from tests.saving.steps import X, assert_mnn_agrees, head_of, layer_named, tune
from tests.saving.tracing.saved import save_and_match
from tests.support import corpus, oracle
from tests.support.checks import assert_matches

STORAGES = [(), ("--fp16",), ("--weightQuantBits", "4"), ("--saveExternalData",)]
each_storage = pytest.mark.parametrize("flags", STORAGES, ids=lambda flags: "".join(flags) or "float32")


def conv_storages(path):
    return [storage(op) for op in open_model(path).net.oplists if "onvolution" in op.type.name]


@each_storage
def test_every_weight_trains_and_is_saved(flags, classifier, tmp_path):
    model = mnn_torch.load(classifier(*flags))
    before = copy.deepcopy(model.state_dict())
    assert len(before) == 12
    report = mnn_torch.save(tune(model), tmp_path / "m.mnn")
    assert not any(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    assert not report.rounded
    assert report.size == sum(path.stat().st_size for path in tmp_path.iterdir())
    assert (tmp_path / "m.mnn.weight").exists() == ("--saveExternalData" in flags)
    assert_mnn_agrees(model, tmp_path / "m.mnn")


@each_storage
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.float64], ids=str)
def test_an_untouched_model_keeps_its_records(flags, dtype, classifier, tmp_path):
    mnn_torch.save(mnn_torch.load(classifier(*flags), dtype=dtype), tmp_path / "m.mnn")
    saved, source = (open_model(path).net.oplists for path in (tmp_path / "m.mnn", classifier(*flags)))
    assert saved == source


def test_only_a_changed_layer_loses_its_encoding(classifier, tmp_path):
    model = mnn_torch.load(classifier("--weightQuantBits", "4"))
    with torch.no_grad():
        layer_named(model, "stem")[1].weight[0, 0, 0, 0] += 1e-4
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert conv_storages(tmp_path / "m.mnn") == [
        "float32",
        *conv_storages(classifier("--weightQuantBits", "4"))[1:],
    ]


def test_copies_save_when_the_source_is_gone(classifier, tmp_path):
    for path in classifier("--saveExternalData").parent.glob("model.mnn*"):
        shutil.copy(path, tmp_path)
    model = tune(mnn_torch.load(tmp_path / "model.mnn"))
    for path in tmp_path.iterdir():
        path.unlink()
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double()
    for other in (*copies, torch.compile(model, backend="eager")):
        mnn_torch.save(other, tmp_path / "m.mnn")
        assert_mnn_agrees(model, tmp_path / "m.mnn")


@pytest.mark.parametrize(
    ("weights", "name"), [("fp16", "fp16"), ("original", "int4"), *((n, f"int{n}") for n in range(2, 9))]
)
def test_compression_reports_the_error_that_mnn_shows(weights, name, classifier, tmp_path):
    model = tune(mnn_torch.load(classifier("--weightQuantBits", "4")), rate=0.02)
    report = mnn_torch.save(model, tmp_path / "m.mnn", weights=weights)
    assert conv_storages(tmp_path / "m.mnn")[0] == name
    (x,) = model.example_inputs()
    exact, (rounded,) = model(x).detach().numpy(), oracle.run(tmp_path / "m.mnn", {"x": x}).values()
    assert report.output_error == pytest.approx(np.abs(rounded - exact).max() / np.abs(exact).max(), abs=1e-5)
    stored = mnn_torch.load(tmp_path / "m.mnn")
    for key, _, error in report.rounded:
        wanted, found = (x.get_parameter(key).detach() for x in (model, stored))
        assert 0 < error == pytest.approx(float((found - wanted).abs().max() / wanted.abs().max()))
        limit = 1e-3 if name == "fp16" else 1.01 / (2 ** int(name[3:]) - 1)
        # Searched scales clip a few weights, so for them half a step bounds the typical error.
        typical = float((found - wanted).square().mean().sqrt() / wanted.abs().max())
        assert (typical if isinstance(weights, int) else error) < limit
    assert report.rounded[0].name in repr(report)


def test_weights_beyond_fp16_stay_float32(classifier, tmp_path):
    model = mnn_torch.load(classifier())
    layer_named(model, "stem")[1].weight.data[0] = 1e6
    mnn_torch.save(model, tmp_path / "m.mnn", weights="fp16")
    assert conv_storages(tmp_path / "m.mnn")[:2] == ["float32", "fp16"]


def test_a_large_model_gets_a_side_file(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_LARGEST_INLINE", 100)
    mnn_torch.save(model := tune(mnn_torch.load(classifier())), tmp_path / "m.mnn")
    assert (tmp_path / "m.mnn.weight").stat().st_size > 100
    assert_mnn_agrees(model, tmp_path / "m.mnn")


def test_memory_format_does_not_reach_the_file(classifier, tmp_path):
    model = tune(mnn_torch.load(classifier("--fp16")).to(memory_format=torch.channels_last))
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert_mnn_agrees(model, tmp_path / "m.mnn")


@each_storage
@pytest.mark.parametrize("bias", [True, False])
def test_a_new_head(flags, bias, classifier, tmp_path):
    model = mnn_torch.load(classifier(*flags))
    setattr(model, head_of(model), nn.Linear(6, 11, bias))
    mnn_torch.save(tune(model), tmp_path / "m.mnn")
    assert model(X).shape == (1, 11)
    assert_mnn_agrees(model, tmp_path / "m.mnn")


def test_wider_convolutions(classifier, tmp_path):
    model = mnn_torch.load(classifier())
    layers = {
        "stem": nn.Conv2d(3, 10, 3, padding=1),
        "depthwise": nn.Conv2d(10, 10, 3, groups=10),
        "up": nn.ConvTranspose2d(10, 6, 2, 2),
    }
    for start, layer in layers.items():
        setattr(model, layer_named(model, start)[0], layer)
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert_mnn_agrees(model, tmp_path / "m.mnn")


def test_pruned_and_parametrised_weights(classifier, tmp_path):
    model = mnn_torch.load(classifier())
    prune.l1_unstructured(layer_named(model, "stem")[1], "weight", 0.5)
    parametrizations.weight_norm(getattr(model, head_of(model)))
    seen = []
    layer_named(model, "up")[1].register_forward_hook(lambda module, args, y: seen.append(y.shape))
    mnn_torch.save(tune(model), tmp_path / "m.mnn")
    assert_mnn_agrees(model, tmp_path / "m.mnn")


def put(start, layer):
    return lambda model: setattr(model, layer_named(model, start)[0], layer)


def drop_a_relu(model):
    node = next(node for node in model.graph.nodes if "relu" in str(node.target))
    node.replace_all_uses_with(node.args[0])
    model.graph.erase_node(node)
    model.recompile()


EDITS = {
    "stem.*kernel_size": put("stem", nn.Conv2d(3, 8, 1)),
    "stem.*Sequential": put("stem", nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh())),
    "norm.*Identity": put("norm", nn.Identity()),
    "stem.*padding_mode='reflect'": lambda model: setattr(
        layer_named(model, "stem")[1], "padding_mode", "reflect"
    ),
    "hook on 'up": lambda model: layer_named(model, "up")[1].register_forward_hook(
        lambda module, args, y: -y
    ),
    "'adapter' was added": lambda model: model.add_module("adapter", nn.Linear(2, 2)),
    "parameter 'gain'": lambda model: model.register_parameter("gain", nn.Parameter(torch.ones(1))),
    "graph was edited at 'depthwise": drop_a_relu,
}
FAULTS = {
    "width in 'stem": put("stem", nn.Conv2d(3, 9, 3, padding=1)),
    "stem.*NaN": lambda model: layer_named(model, "stem")[1].bias.data.fill_(torch.nan),
    "stem.*infinity": lambda model: layer_named(model, "stem")[1].weight.data[0].fill_(-torch.inf),
    "meta device": lambda model: model.to("meta"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_the_file_cannot_express_is_traced(edit, classifier, tmp_path):
    model = mnn_torch.load(classifier())
    EDITS[edit](model)
    save_and_match(model, tmp_path, model.example_inputs())


@pytest.mark.parametrize("message", FAULTS)
def test_a_model_that_does_not_run_is_refused(message, classifier, tmp_path):
    model = mnn_torch.load(classifier())
    FAULTS[message](model)
    with pytest.raises(mnn_torch.MNNError, match=message):
        mnn_torch.save(model, tmp_path / "m.mnn")
    assert not list(tmp_path.iterdir())


def test_weights_out_and_back_in(classifier, tmp_path, capsys):
    source, tensors, packed = map(str, (classifier("--fp16"), tmp_path / "w.safetensors", tmp_path / "m.mnn"))
    assert cli.main(["weights", source, tensors]) == 0
    model = mnn_torch.load(source)
    assert_matches([load_file(tensors)[name] for name in model.state_dict()], model.state_dict(), 0)
    setattr(model, head_of(model), nn.Linear(6, 2))
    save_file(tune(model).state_dict(), tensors)
    assert cli.main(["pack", source, tensors, packed]) == 0
    assert_mnn_agrees(model, packed)
    head = head_of(model)
    for key, tensor, message in [
        ("wieght", torch.ones(2), f"did you mean '{head}.weight'"),
        ("weight", torch.ones(2, 6), f"'{head}.bias' has to be given too"),
        ("weight", torch.ones(5, 6, 1), "needs floats shaped like [5, 6]"),
        ("bias", torch.ones(5, dtype=torch.int8), "got torch.int8"),
    ]:
        save_file({f"{head}.{key}": tensor}, tensors)
        assert cli.main(["pack", source, tensors, packed]) == 2
        assert message in capsys.readouterr().err


def defined(name, outputs):
    """The outputs without the end of one model's, which MNN reads from stale memory."""
    return [x.flatten()[: 447 * 447] for x in outputs.values()] if name == READS_STALE_MEMORY else outputs


@pytest.mark.slow
@corpus.each_model("basic", "advanced", "int8")
def test_a_published_model_is_saved_unchanged_and_tuned(name, tmp_path):
    model, inputs, path = mnn_torch.load(corpus.path(name)), corpus.inputs(name), tmp_path / "m.mnn"
    mnn_torch.save(model, path)
    assert open_model(path).net == open_model(corpus.path(name)).net
    assert_matches(defined(name, oracle.run(path, inputs)), defined(name, corpus.mnn_outputs(name)), 0)
    if not list(model.parameters()):
        return
    tensors = [torch.tensor(inputs[spec.name]) for spec in model.input_specs]
    mnn_torch.save(tune(model, tensors, steps=2, rate=1e-4), path)
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)
    with torch.no_grad():
        actual, expected = model.run(dict(zip(inputs, tensors, strict=True))), oracle.run(path, inputs)
    assert any(not np.array_equal(x, corpus.mnn_outputs(name)[key]) for key, x in expected.items())
    if corpus.MANIFEST[name]["group"] != "int8":
        return assert_matches(defined(name, actual), defined(name, expected), 3e-4)
    assert {kind[:3] for kind in conv_storages(path)} <= {"int"}
    for key, x in expected.items():
        assert torch.cosine_similarity(actual[key].flatten(), torch.tensor(x).flatten(), dim=0) >= 0.99


@corpus.each_model(where=lambda entry: entry["name"] == "bench-squeezenet11-caffe-noweights")
def test_random_weights_make_a_file_that_mnn_runs(name, tmp_path):
    model, inputs = mnn_torch.load(corpus.path(name), missing_weights="random"), corpus.inputs(name)
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert_matches(model(*map(torch.tensor, inputs.values())), oracle.run(tmp_path / "m.mnn", inputs), 1e-4)
