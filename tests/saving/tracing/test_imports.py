"""Imported models inside other modules, and edited ones, keep what their files hold."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.export import Dim

import mnn_torch
from mnn_torch import data
from mnn_torch.checking.metrics import relative_error
from mnn_torch.format import open_model
from mnn_torch.format.schema import OpType
from mnn_torch.format.weights import storage
from tests import cases
from tests.saving.tracing.saved import Function, in_mnn, op_types, save_and_match, tensors, write_unchecked
from tests.support import corpus
from tests.support.graphs import Graph


def storages(path):
    return Counter(
        storage(op)
        for op in open_model(path).net.oplists
        if "Conv" in op.type.name and op.type.name != "ConvertTensor"
    )


@pytest.fixture(scope="module")
def four_bits(tmp_path_factory):
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    )
    path = tmp_path_factory.mktemp("imports") / "four.mnn"
    mnn_torch.save(nn.Sequential(*layers), path, (torch.rand(1, 3, 12, 12),), weights=4)
    return path


def test_a_wrapper_with_preprocessing_and_an_argmax(four_bits, tmp_path):
    model = mnn_torch.load(four_bits)
    module = Function(lambda x: (y := model(x.permute(0, 3, 1, 2) / 255 - 0.5), y.argmax(1)), model=model)
    images = [(torch.randint(256, (n, 12, 12, 3), dtype=torch.uint8),) for n in (1, 3)]
    assert storages(save_and_match(module, tmp_path, images[0])) == {"int4": 3}
    assert storages(save_and_match(module, tmp_path, *images, dynamic_shapes=({0: Dim.AUTO},))) == {"int4": 3}


def test_two_models_in_a_row(four_bits, tmp_path):
    first = mnn_torch.load(data.UPSCALER)
    x = torch.rand(1, first.example_inputs()[0].shape[1], 6, 6)
    second = mnn_torch.load(four_bits)
    module = Function(
        lambda x: second(first(first(x))[..., :12, :12].expand(1, 3, -1, -1)), a=first, b=second
    )
    assert storages(save_and_match(module, tmp_path, (x,)))["int4"] == 3


def test_a_replaced_layer_leaves_the_others_encoded(four_bits, tmp_path):
    model = mnn_torch.load(four_bits)
    name = [name for name, layer in model.named_children() if isinstance(layer, nn.Conv2d)][1]
    setattr(model, name, nn.Sequential(nn.Conv2d(8, 8, 5), nn.Tanh()))
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert storages(tmp_path / "m.mnn") == {"int4": 2, "float32": 1}
    assert relative_error(in_mnn(tmp_path / "m.mnn", x := model.example_inputs())[0], model(*x)) < 1e-5


def test_peft_adapters(four_bits, tmp_path):
    peft = pytest.importorskip("peft")
    model = mnn_torch.load(four_bits)
    names = [name for name, layer in model.named_children() if isinstance(layer, nn.Conv2d | nn.Linear)]
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False))
    assert storages(save_and_match(adapted, tmp_path, (torch.rand(1, 3, 12, 12),))) == {
        "int4": 3,
        "float32": 6,
    }


@pytest.mark.slow
@corpus.each_model("basic", "advanced", "int8")
def test_a_wrapped_model_is_its_own_file(name, tmp_path):
    arrays = corpus.inputs(name)
    model = mnn_torch.load(corpus.path(name), input_shapes={key: x.shape for key, x in arrays.items()})
    inputs = tuple(torch.from_numpy(arrays[spec.name]) for spec in model.input_specs)
    path = write_unchecked(Function(model, model=model), tmp_path / "m.mnn", inputs)
    if name != "wechat-qr-superres-caffe":  # MNN reads stale memory in its last op.
        for actual, expected in zip(in_mnn(path, inputs), corpus.mnn_outputs(name).values(), strict=True):
            assert relative_error(actual, torch.as_tensor(expected)) == 0
    assert path.stat().st_size < 1.01 * corpus.path(name).stat().st_size
    assert (Counter(op_types(path)) - Counter(op_types(corpus.path(name)))).keys() <= {"ConvertTensor"}


@pytest.mark.slow
@corpus.each_model("int8")
def test_an_edited_int8_model_stays_int8(name, tmp_path):
    model = mnn_torch.load(corpus.path(name))
    first, layer = next((name, x) for name, x in model.named_children() if isinstance(x, nn.Conv2d))
    setattr(model, first, nn.Sequential(layer, nn.Identity()))
    mnn_torch.save(model, tmp_path / "m.mnn")
    saved = mnn_torch.load(tmp_path / "m.mnn")
    kinds = [Counter(type(x) for x in m.modules() if isinstance(x, nn.Conv2d)) for m in (saved, model)]
    assert kinds[0] == kinds[1]
    assert sum(op_types(tmp_path / "m.mnn").values()) < 2 * sum(op_types(corpus.path(name)).values())
    inputs = model.example_inputs()
    for actual, expected in zip(tensors(saved(*inputs)), tensors(model(*inputs)), strict=True):
        assert torch.cosine_similarity(actual.flatten(), expected.flatten(), 0) > 0.995


@pytest.mark.parametrize("family", ["control", "tensor_array"])
def test_subgraphs_are_copied_for_each_call(family, tmp_path):
    case = next(x for x in cases.families()[family] if x.op.name in ("While", "TensorArrayRead"))
    model, inputs = case.model(), tuple(case.inputs())
    module = Function(
        lambda *x: (model(*x), model(*(y * 2 if y.is_floating_point() else y for y in x))), m=model
    )
    save_and_match(module, tmp_path, inputs)


@pytest.mark.slow
@corpus.each_model("int8", where=lambda entry: "mobilenet" in entry["name"])
def test_float_preprocessing_before_an_int8_model(name, tmp_path):
    """Its last bits differ in MNN, and one other rounding spreads through the model."""
    torch.manual_seed(0)
    model = mnn_torch.load(corpus.path(name))
    module = Function(lambda x: model(nn.functional.interpolate(x / 255, 224, mode="bilinear")), model=model)
    x = (torch.randint(256, (1, 3, 300, 333), dtype=torch.uint8),)
    mnn_torch.save(module, tmp_path / "m.mnn", x)
    assert torch.cosine_similarity(in_mnn(tmp_path / "m.mnn", x)[0], module(*x)) > 0.95


@pytest.fixture
def packed_model(tmp_path):
    graph = Graph()
    x = graph.input("x", (1, 3, 4, 5), "NC4HW4")
    (tmp_path / "packed.mnn").write_bytes(graph.file(graph.op(OpType.TanH, None, x)))
    return mnn_torch.load(tmp_path / "packed.mnn")


@pytest.mark.parametrize(
    ("forward", "tags"),
    [
        (lambda model, x: model(x), ["NC4HW4", "NC4HW4"]),
        (lambda model, x: model(x * 2) * 2, ["NCHW", "NCHW"]),
        (lambda model, x: (model(x), x.flatten().cumsum(0), x.argmax(1)), ["NC4HW4"] * 2 + ["NCHW"] * 2),
    ],
)
def test_ports_that_belong_to_an_import_keep_its_tags(forward, tags, packed_model, tmp_path):
    module = Function(lambda x: forward(packed_model, x), model=packed_model)
    saved = mnn_torch.load(save_and_match(module, tmp_path, (torch.randn(1, 3, 4, 5),)))
    assert [spec.layout for spec in (*saved.input_specs, *saved.output_specs)] == tags
