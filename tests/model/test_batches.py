"""N samples give the N single results. An axis that is time or height stays what the graph makes of it."""

import numpy as np
import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.format.schema import Eltwise, EltwiseType, OpType
from tests.cases.case import Case
from tests.importer.test_corpus import READS_STALE_MEMORY
from tests.support import corpus, oracle
from tests.support.checks import as_tuple, assert_matches

IMAGE, VECTOR = (3, 4, 6), (6,)


class Network(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(3, 4, 1), nn.Linear(6, 6)
        self.token, self.function = nn.Parameter(torch.rand(1, 1, 6)), function

    def forward(self, *inputs):
        return self.function(self, *inputs)


def converted(function, shapes, folder, free=False):
    network = Network(function)
    inputs = {f"x{i}": torch.rand(1, *shape) for i, shape in enumerate(shapes)}
    axes = {name: {0: f"{name}_length"} for name in inputs} if free else None
    return network, oracle.convert_torch(network, inputs, folder / "model.mnn", dynamic_axes=axes)


def singles(function, *inputs):
    results = [as_tuple(function(*(x[i : i + 1] if len(x) > 1 else x for x in inputs))) for i in range(3)]
    return [
        torch.cat([torch.atleast_1d(torch.as_tensor(x)) for x in parts])
        for parts in zip(*results, strict=True)
    ]


ASSUMING_ONE = {
    "boxes": (IMAGE, lambda m, x: m.conv(x).permute(0, 2, 3, 1).reshape(1, -1, 4).softmax(1)),
    "flatten": (IMAGE, lambda m, x: m.linear(m.conv(x).reshape(1, 16, 6))),
    "shuffle": (IMAGE, lambda m, x: m.conv(x).reshape(2, 2, 24).permute(1, 0, 2).reshape(1, 4, 4, 6)),
    "rows": (IMAGE, lambda m, x: m.conv(x).reshape(4, -1).softmax(0)),
    "class-token": (IMAGE, lambda m, x: torch.cat([m.token, m.conv(x).flatten(1, 2)], 1)),
    "interleaved": (IMAGE, lambda m, x: m.conv(x).transpose(0, 1).reshape(-1, 24)),
    "side-by-side": (IMAGE, lambda m, x: m.conv(x).transpose(0, 1).flatten(1)),
    "first": (IMAGE, lambda m, x: m.conv(x)[0]),
    "slice": (IMAGE, lambda m, x: m.conv(x)[:1, 1:]),
    "global-mean": (IMAGE, lambda m, x: m.conv(x - x.mean())),
    "scalar": (IMAGE, lambda m, x: m.conv(x).max()),
    "flat-softmax": (IMAGE, lambda m, x: m.conv(x).reshape(-1).softmax(0)),
    "vector": (VECTOR, lambda m, x: m.linear(x).reshape(1, -1, 2).softmax(1)),
    "vector-first": (VECTOR, lambda m, x: m.linear(x)[0]),
}
ALONG_TIME = {
    "softmax": lambda m, x: m.linear(x).softmax(0),
    "mean": lambda m, x: m.linear(x).mean(0),
    "cumsum": lambda m, x: m.linear(x).cumsum(0),
    "last": lambda m, x: m.linear(x)[-1],
    "attention": lambda m, x: ((m.linear(x) @ x.T).softmax(1) @ x)[0],
    "batch-axis-in-front": lambda m, x: m.linear(x.reshape(1, -1, 6)).softmax(1),
    "longest": lambda m, x: m.linear(x)[:8],
    "convolution": lambda m, x: m.conv(x.T.reshape(1, 3, 2, -1)).softmax(3),
}


@pytest.mark.parametrize("name", ASSUMING_ONE)
def test_a_graph_exported_for_one_sample_takes_three(name, tmp_path):
    shape, function = ASSUMING_ONE[name]
    network, path = converted(function, [shape], tmp_path)
    x = torch.rand(3, *shape)
    assert_matches(mnn_torch.load(path, batching="samples")(x), singles(network, x), 1e-5)
    if shape == IMAGE:
        assert_matches(mnn_torch.load(path)(x), singles(network, x), 1e-5)


@pytest.mark.parametrize("name", ALONG_TIME)
def test_a_free_first_axis_may_be_time(name, tmp_path):
    network, path = converted(ALONG_TIME[name], [VECTOR], tmp_path, free=True)
    x = torch.rand(10, *VECTOR)
    assert_matches(mnn_torch.load(path, batching="graph")(x), network(x), 1e-5)
    if name in ("attention", "convolution"):
        assert_matches(mnn_torch.load(path)(x), network(x), 1e-5)
    else:
        with pytest.raises(mnn_torch.InputError, match=r"layer '.*batching=.samples.*batching=.graph"):
            mnn_torch.load(path)(x)


def test_a_batch_axis_that_the_graph_moves_stays_there(tmp_path):
    network, path = converted(lambda m, x: m.conv(x).mean(2).permute(2, 0, 1), [IMAGE], tmp_path)
    x = torch.rand(3, *IMAGE)
    assert_matches(mnn_torch.load(path)(x), network(x), 1e-5)
    assert_matches(mnn_torch.load(path, batching="samples")(x), singles(network, x), 1e-5)
    assert mnn_torch.load(path)(x[:0]).shape == (6, 0, 4)


def test_a_sum_that_pairs_pixels_in_memory_order_keeps_samples_apart():
    x, y = torch.rand(3, 3, 4, 5), torch.rand(3, 3, 5, 6)
    file = Case(OpType.Eltwise, Eltwise(type=EltwiseType.SUM), [x[:1], y[:1]], "NC4HW4").file
    with pytest.warns(UserWarning, match="memory order"):
        model = mnn_torch.load(file)
    assert_matches(model(x, y), singles(lambda x, y: oracle.run(file, {"x0": x, "x1": y}), x, y), 1e-6)


def test_an_input_of_one_sample_is_shared(tmp_path):
    network, path = converted(lambda m, x, y: (m.conv(x) + y).reshape(1, -1), [IMAGE, VECTOR], tmp_path)
    model, x, y = mnn_torch.load(path), torch.rand(3, *IMAGE), torch.rand(3, *VECTOR)
    for inputs in ((x, y), (x, y[:1]), (x[:1], y)):
        assert_matches(model(*inputs), singles(network, *inputs), 1e-5)
    with pytest.raises(mnn_torch.InputError, match=r"equally many, got \[3, 2\]"):
        model(x, y[:2])


def test_a_batch_of_data_dependent_lengths_is_refused(tmp_path):
    network, path = converted(lambda m, x: (m.conv(x) > 0).nonzero(), [IMAGE], tmp_path)
    x = torch.rand(3, *IMAGE)
    with pytest.raises(mnn_torch.InputError, match="depend on the data"):
        mnn_torch.load(path)(x)
    assert_matches(mnn_torch.load(path, batching="graph")(x), network(x), 0)


def test_the_graph_as_it_stands_gives_mnns_batch(tmp_path):
    _, path = converted(ASSUMING_ONE["boxes"][1], [IMAGE], tmp_path)
    x = torch.rand(3, *IMAGE)
    assert_matches(mnn_torch.load(path, batching="graph")(x), oracle.run(path, {"x0": x}), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["boxes", "class-token", "global-mean"])
def test_batches_train_compile_and_export(name, tmp_path):
    network, path = converted(ASSUMING_ONE[name][1], [IMAGE], tmp_path)
    model, x = mnn_torch.load(path), torch.rand(3, *IMAGE, requires_grad=True)
    (expected,) = singles(network, x)
    assert_matches(*(torch.autograd.grad(y.square().sum(), x) for y in (model(x), expected)), 1e-4)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_matches(compiled(x), expected, 1e-5)
    exported = torch.export.export(
        model, (torch.rand(2, *IMAGE),), dynamic_shapes=({0: torch.export.Dim("n")},)
    )
    assert_matches(exported.module()(x), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_graph_run_per_sample_compiles_for_many_batch_sizes(fullgraph, tmp_path):
    """With ``fullgraph``, a ninth graph would be an error. Without it, Inductor cannot take a loop."""
    torch.compiler.reset()
    network, path = converted(ASSUMING_ONE["global-mean"][1], [IMAGE], tmp_path)
    model = mnn_torch.load(path)
    compiled = torch.compile(model, fullgraph=fullgraph, backend="aot_eager" if fullgraph else "inductor")
    for count in range(1, 12) if fullgraph else (4, 5):
        x = torch.rand(count, *IMAGE)
        results = compiled(x), torch.cat([network(sample[None]) for sample in x])
        assert_matches(*results, 1e-5)
        weights = next(model.parameters()), network.conv.weight
        gradients = (torch.autograd.grad(y.square().sum(), w) for y, w in zip(results, weights, strict=True))
        assert_matches(*gradients, 1e-4)


@corpus.each_model(where=lambda entry: entry["group"] != "no-oracle")
@pytest.mark.filterwarnings("ignore:.*memory order")
def test_published_models_take_an_empty_batch_and_never_find_one_ambiguous(name):
    model = mnn_torch.load(corpus.path(name))
    inputs = [torch.tensor(corpus.inputs(name)[spec.name]) for spec in model.input_specs]
    assert "either" not in dict(model.batching.modes).values()
    if all(x.ndim > 1 and len(x) == 1 for x in inputs):
        with torch.no_grad():
            assert {len(y) for y in as_tuple(model(*(x[:0] for x in inputs)))} == {0}


@corpus.each_model("basic", where=lambda entry: all(len(x["shape"]) == 4 for x in entry["inputs"]))
def test_three_images_give_three_of_mnns_single_results(name):
    samples = [corpus.inputs(name, seed) for seed in range(3)]
    results = [oracle.run(corpus.path(name), sample).values() for sample in samples]
    batch = {key: torch.tensor(np.concatenate([sample[key] for sample in samples])) for key in samples[0]}
    with torch.no_grad():
        actual = mnn_torch.load(corpus.path(name)).run(batch)
    expected = [np.concatenate(parts) for parts in zip(*results, strict=True)]
    if name == READS_STALE_MEMORY:  # Past the first 447 x 447 values of an image, MNN's are not defined.
        actual, expected = ([x.reshape(3, -1)[:, : 447**2] for x in as_tuple(y)] for y in (actual, expected))
    assert_matches(actual, expected, corpus.MANIFEST[name]["tolerance"])
