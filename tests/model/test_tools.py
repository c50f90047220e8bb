"""Tools that walk a model: attribution, torch's two older tracers, and adapters."""

import numpy as np
import pytest
import torch
from torch import fx, nn

import mnn_torch
from mnn_torch import ops
from mnn_torch.ops.quantized.convolution import Int8Conv2d
from mnn_torch.ops.quantized.rounding import Grid
from tests.model.test_batches import ASSUMING_ONE, IMAGE, VECTOR, converted, singles
from tests.support import oracle
from tests.support.checks import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")

CORE_OPS = {
    "scale": ops.Scale(4),
    "resize": ops.Resize(2, 1.5),
    "interp": ops.Interp((5, 7)),
    "depth_to_space": ops.DepthToSpace(2),
    "space_to_depth": ops.SpaceToDepth(2),
    "space_to_batch": ops.SpaceToBatchND((2, 2)),
    "batch_to_space": ops.BatchToSpaceND((2, 1)),
    "image_process": ops.ImageProcess((5, 3), source_format="RGBA", normal=1 / 255),
    "learned_matrix": ops.ImageProcess((3, 3), source_format="RGBA", matrix=nn.Parameter(torch.eye(3))),
}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    torch.manual_seed(0)
    features = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.ReLU6(), nn.Flatten()
    source = nn.Sequential(*features, nn.Linear(24, 8), nn.ReLU(), nn.Linear(8, 3), nn.Tanh())
    path = tmp_path_factory.mktemp("tools") / "model.mnn"
    return source, oracle.convert_torch(source, {"x": torch.rand(1, 3, 6, 8)}, path)


def test_activations_are_layers_without_state(classifier):
    source, path = classifier
    model = mnn_torch.load(path)
    kinds = [type(layer) for layer in model.children() if not list(layer.parameters())]
    assert [kind for kind in kinds if kind in (nn.ReLU, nn.ReLU6, nn.Tanh)] == [
        nn.ReLU,
        nn.ReLU6,
        nn.ReLU,
        nn.Tanh,
    ]
    assert len(model.state_dict()) == len(source.state_dict())


@pytest.mark.filterwarnings("ignore:Setting backward hooks")
def test_guided_backprop_is_the_source_networks(classifier):
    attr = pytest.importorskip("captum.attr")
    source, path = classifier
    x = torch.randn(2, 3, 6, 8, requires_grad=True)
    ours, theirs = (attr.GuidedBackprop(m).attribute(x, target=1) for m in (mnn_torch.load(path), source))
    assert_matches(ours, theirs, 1e-4)
    assert not torch.allclose(theirs, attr.Saliency(source).attribute(x, target=1, abs=False))


@pytest.mark.parametrize("nested", [False, True])
def test_symbolic_trace_shows_the_layers(classifier, nested):
    source, path = classifier
    model = mnn_torch.load(path)
    traced, x = fx.symbolic_trace(nn.Sequential(model) if nested else model), torch.randn(3, 3, 6, 8)
    assert_matches(traced(x), source(x), 1e-5)
    assert len(traced.graph.find_nodes(op="placeholder")) == 1
    called = [traced.get_submodule(node.target) for node in traced.graph.find_nodes(op="call_module")]
    assert set(called) == set(model.children())


def test_a_symbolic_trace_refuses_a_batch_that_it_would_mix(tmp_path):
    network, path = converted(ASSUMING_ONE["global-mean"][1], [IMAGE], tmp_path)
    traced, x = fx.symbolic_trace(mnn_torch.load(path)), torch.rand(3, *IMAGE)
    assert_matches(traced(x[:1]), network(x[:1]), 1e-5)
    with pytest.raises(mnn_torch.InputError, match="one sample at a time"):
        traced(x)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", CORE_OPS)
def test_symbolic_trace_takes_the_core_ops(name, nested):
    layer, x = CORE_OPS[name], torch.rand(2, 4, 6, 4) * 255
    assert_matches(fx.symbolic_trace(nn.Sequential(layer) if nested else layer)(x), layer(x), 0)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", ["boxes", "class-token", "global-mean", "scalar"])
def test_a_torchscript_trace_holds_for_any_batch(name, count, tmp_path):
    network, path = converted(ASSUMING_ONE[name][1], [IMAGE], tmp_path)
    torch.jit.trace(mnn_torch.load(path), torch.rand(count, *IMAGE)).save(tmp_path / "traced.pt")
    traced, x = torch.jit.load(tmp_path / "traced.pt"), torch.rand(3, *IMAGE)
    assert_matches(traced(x), singles(network, x), 1e-5)
    traced(x).square().sum().backward()
    assert all(weight.grad is not None for weight in traced.parameters())


def test_a_torchscript_trace_of_an_undecided_graph_fails_on_a_batch(tmp_path):
    network, path = converted(lambda m, x: m.linear(x - x.mean()), [VECTOR], tmp_path)
    x = torch.rand(3, *VECTOR)
    traced = torch.jit.trace(mnn_torch.load(path), x[:1])
    assert_matches(traced(x[1:2]), network(x[1:2]), 1e-5)
    with pytest.raises(RuntimeError, match="Expected 1 elements"):
        traced(x)


def test_peft_adapts_a_float_convolution_and_is_told_why_not_an_int8_one(classifier):
    peft = pytest.importorskip("peft")
    model, x = mnn_torch.load(classifier[1]), torch.randn(2, 3, 6, 8)
    name = next(name for name, layer in model.named_children() if isinstance(layer, nn.Conv2d))
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=[name], init_lora_weights=False))
    before = adapted(x)
    assert not torch.allclose(before, classifier[0](x))
    assert_matches(adapted.merge_and_unload()(x), before, 1e-5)

    int8 = nn.Sequential(Int8Conv2d(3, 4, 1, input_grid=Grid(0.5), output_grid=Grid(0.25)))
    with pytest.raises(ValueError, match=r"int8 convolution .* rounding and fused ReLU"):
        peft.get_peft_model(int8, peft.LoraConfig(r=2, target_modules=["0"]))


def test_image_process_takes_pictures_as_opencv_gives_them():
    picture = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    picture.flags.writeable = False
    rgb = picture[..., ::-1].astype(np.float32)
    assert_matches(ops.ImageProcess((6, 8), source_format="BGR")(picture), rgb, 0)
    assert_matches(ops.image_process([picture[..., ::-1]] * 2, (6, 8)), np.stack([rgb, rgb]), 0)
    grey = ops.ImageProcess((6, 8), source_format="GRAY", dest_format="GRAY", output_layout="NCHW")
    assert_matches(grey(picture[..., 2]), rgb[None, ..., 0], 0)
