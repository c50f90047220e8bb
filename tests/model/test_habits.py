"""An imported model does what any ``nn.Module`` does. Its source network is the reference."""

import copy
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mnn_torch
from tests.support import oracle
from tests.support.checks import assert_matches


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.mix, self.head = nn.Conv2d(3, 6, 3, padding=1), nn.Conv2d(6, 5, 1), nn.Linear(5, 4)

    def forward(self, x):
        x = F.interpolate(self.stem(x).sigmoid(), scale_factor=2.0, mode="bilinear")
        x = F.max_pool2d(self.mix(x).relu(), 2)
        return self.head(x.permute(0, 2, 3, 1).reshape(1, -1, 5)).softmax(1)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    torch.manual_seed(0)
    network, path = Network(), tmp_path_factory.mktemp("habits") / "model.mnn"
    return network, oracle.convert_torch(network, {"x": torch.rand(1, 3, 6, 8)}, path)


@pytest.fixture
def network(converted):
    return copy.deepcopy(converted[0])


@pytest.fixture
def path(converted):
    return converted[1]


@pytest.fixture
def model(path):
    return mnn_torch.load(path)


@pytest.fixture
def x():
    return torch.randn(1, 3, 6, 8)


def stem_of(model):
    return next((name, layer) for name, layer in model.named_children() if isinstance(layer, nn.Conv2d))


def singles(network, batch):
    return torch.cat([network(x[None]) for x in batch])


def loss(y):
    return y.square().sum()


def through_torch_save(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_is_whole_and_shares_nothing(clone, model, network, path, tmp_path):
    other, batch = clone(clone(model)), torch.randn(3, 3, 4, 10)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    assert isinstance(other, mnn_torch.Model) and not other.training
    assert (other.input_specs, other.output_specs) == (model.input_specs, model.output_specs)
    assert_matches(other(batch), singles(network, batch), 1e-5)
    mnn_torch.save(other, tmp_path / "copy.mnn")
    assert_matches(oracle.run(tmp_path / "copy.mnn", {"x": batch[:1]}), network(batch[:1]), 1e-5)


def test_a_shallow_copy_shares_its_weights(model, network, x):
    other = copy.copy(model)
    assert list(map(id, other.parameters())) == list(map(id, model.parameters()))
    assert_matches(other(x), network(x), 1e-5)


@pytest.mark.slow
def test_another_process_reads_the_pickle_and_has_the_same_keys(model, network, path, x, tmp_path):
    torch.save((model, x, network(x).detach()), tmp_path / "model.pt")
    code = """import sys, torch
model, x, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(model(x), expected)
import mnn_torch
assert list(mnn_torch.load(sys.argv[2]).state_dict()) == list(model.state_dict())"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt", path], check=True)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_holds_every_weight(assign, model, network, path, x):
    assert sum(map(torch.numel, model.state_dict().values())) == sum(map(torch.numel, network.parameters()))
    torch.save(mnn_torch.load(path).state_dict(), buffer := io.BytesIO())
    for weight in model.parameters():
        nn.init.zeros_(weight)
    model.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True), assign=assign)
    assert_matches(model(x), network(x), 1e-5)


def test_hooks_see_and_change_a_layers_output(model, network, x):
    seen = []
    for layer in (stem_of(model)[1], network.stem):
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
        layer.register_forward_hook(lambda _, inputs, output: seen.append(output) or output * 2)
    assert_matches(model(x), network(x), 1e-5)
    assert_matches(*seen, 1e-5)


@pytest.mark.parametrize("grad", [False, True])
def test_what_a_hook_keeps_is_not_overwritten(grad, model, network, x):
    seen = []
    for module in (model, network):
        _, second, *_ = (layer for layer in module.children() if isinstance(layer, nn.Conv2d))
        second.register_forward_hook(lambda _, inputs, output: seen.append(output))
        with torch.set_grad_enabled(grad):
            module(x)
    assert seen[1].min() < 0
    assert_matches(*seen, 1e-5)


def test_backward_hooks_and_hooks_on_the_model(model, network, x):
    seen = []
    for module in (model, network):
        for layer in [layer for layer in module.children() if isinstance(layer, nn.Conv2d)][:2]:
            layer.register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs[0]))
        module.register_forward_hook(lambda _, inputs, output: output * 10)
        loss(module(x.requires_grad_())).backward()
    assert_matches(seen[:2], seen[2:], 1e-3)


def test_a_layer_can_be_replaced(model, network, x):
    network.stem = nn.Sequential(nn.Conv2d(3, 6, 5, padding=2), nn.Tanh())
    setattr(model, stem_of(model)[0], network.stem)
    for module in (model, copy.deepcopy(model)):
        assert_matches(module(x), network(x), 1e-5)


def test_a_layer_can_be_parametrised(model, network, x):
    for layer in (stem_of(model)[1], network.stem):
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
    assert_matches(model(x), network(x), 1e-5)


def test_it_trains_inside_a_larger_model(model, network, x):
    before, results = nn.Conv2d(3, 3, 1), []
    for inner in (model, network):
        outer = copy.deepcopy(nn.Sequential(before, inner, nn.Flatten())).double().train()
        optimizer = torch.optim.SGD(outer.parameters(), lr=10)
        loss(outer(x.double())).backward()
        optimizer.step()
        results.append(pickle.loads(pickle.dumps(outer))(x.double()))
    assert_matches(*results, 1e-5)


@pytest.mark.slow
def test_it_compiles_and_exports_inside_a_larger_model(model, network):
    torch.compiler.reset()
    outer, batch = nn.Sequential(nn.Tanh(), model), torch.randn(3, 3, 6, 8)
    compiled = torch.compile(outer, fullgraph=True, backend="aot_eager")
    torch.export.save(torch.export.export(outer, (batch,)), buffer := io.BytesIO())
    strict = torch.export.export(outer, (batch,), strict=True)
    for module in (compiled, torch.export.load(io.BytesIO(buffer.getvalue())).module(), strict.module()):
        assert_matches(module(batch), singles(network, batch.tanh()), 1e-5)


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda x: loss(f(x)))(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "jacrev": lambda f, x: torch.func.jacrev(lambda x: f(x)[0, 0])(x),
    "hessian": lambda f, x: torch.func.hessian(lambda k: loss(f(k * x)))(x.new_ones(1, 3, 1, 1)),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, -x])),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "checkpoint": lambda f, x: torch.autograd.grad(
        loss(checkpoint(f, x.requires_grad_(), use_reentrant=False)), x
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(name, model, network, x):
    assert_matches(*(TRANSFORMS[name](f.double(), x.double()) for f in (model, network)), 1e-5)


def test_per_sample_gradients_and_ensembles(model, network):
    batch, gradients, ensembles = torch.randn(3, 1, 3, 6, 8).double(), [], []
    for module, key in ((model.double(), f"{stem_of(model)[0]}.weight"), (network.double(), "stem.weight")):

        def call(weight, x, module=module, key=key):
            return torch.func.functional_call(module, {key: weight}, (x,))

        weight = module.get_parameter(key).detach()
        gradients.append(torch.vmap(torch.func.grad(lambda w, x: loss(call(w, x))), (None, 0))(weight, batch))
        ensembles.append(torch.vmap(call, (0, None))(torch.stack([weight, -weight]), batch[0]))
    assert_matches(*gradients, 1e-5)
    assert_matches(*ensembles, 1e-5)


def test_threads_share_one_model(model, network):
    inputs = [torch.randn(1 + i % 3, 3, 4 + i % 5, 20 + i % 7) for i in range(48)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(model), inputs))
    assert_matches(results, [singles(network, x) for x in inputs], 1e-5)


def test_training_follows_a_load_and_a_call_under_inference_mode(path, network, x):
    with torch.inference_mode():
        model = mnn_torch.load(path)
        model(x)
    for module in (model, network):
        loss(module.train()(x)).backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert_matches(stem_of(model)[1].weight.grad, network.stem.weight.grad, 1e-3)


def test_the_default_device_and_dtype_do_not_leak_in(path, network, x):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            actual = mnn_torch.load(path, device="cpu")(x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert actual.dtype == torch.float32
    assert_matches(actual, network(x), 1e-5)
