"""Published models under pickle, ``meta``, compile, export and ONNX, against their own eager results.

``test_corpus`` ties those results to MNN, and ``test_batches`` ties a batch's to MNN's single ones.
"""

import pickle
from functools import lru_cache

import onnxruntime
import pytest
import torch

import mnn_torch
from tests.support import corpus, devices, oracle
from tests.support.checks import as_tuple, assert_matches

pytestmark = pytest.mark.slow
each_model = corpus.each_model("basic")
TOLERANCE = 3e-4
OTHER_SHAPES = {
    "resize-blend": [(14, 9, 3), (31, 50, 3), (31, 50), (1,)],
    "rnnt-predictor-wq": [(7, 4), (7, 1)],
    "ultraface-rfb320": [(1, 3, 120, 200)],
}
"""Shapes beside the manifest's that MNN accepts."""


@pytest.fixture(autouse=True)
def no_grad():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@lru_cache(1)
def load(name):
    return mnn_torch.load(corpus.path(name))


def inputs(name, count=1):
    """The manifest's inputs, with ``count`` samples in each if all of them hold one."""
    samples = [corpus.inputs(name, seed) for seed in range(count if takes_batch(name) else 1)]
    specs = load(name).input_specs
    return tuple(torch.cat([torch.tensor(sample[spec.name]) for sample in samples]) for spec in specs)


def takes_batch(name):
    return all(x["shape"][0] == 1 for x in corpus.MANIFEST[name]["inputs"])


def resized(name):
    ranges = {x["name"]: x["range"] for x in corpus.MANIFEST[name]["inputs"]}
    pairs = zip(load(name).input_specs, OTHER_SHAPES[name], strict=True)
    return tuple(torch.empty(shape).uniform_(*ranges[spec.name]).to(spec.dtype) for spec, shape in pairs)


@each_model
def test_pickle_and_meta(name):
    restored, given = pickle.loads(pickle.dumps(load(name))), inputs(name)
    expected = as_tuple(load(name)(*given))
    assert_matches(restored(*given), expected, 0)
    with torch.enable_grad():
        outputs = devices.assert_clean_on_meta(restored, given)
    assert [(x.shape, x.dtype) for x in outputs] == [(x.shape, x.dtype) for x in expected]


@each_model
def test_compile(name):
    compiled = torch.compile(load(name), fullgraph=True, backend="aot_eager")
    assert_matches(compiled(*inputs(name)), load(name)(*inputs(name)), TOLERANCE)


@corpus.each_model(where=lambda m: m["name"] in ("ultraface-rfb320", "mp-blendshape-tflite", "peppa-kps-wq"))
def test_one_compiled_graph_serves_every_batch(name):
    graphs = []
    compiled = torch.compile(
        load(name), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for count in (2, 3):
        (x,) = inputs(name, count)
        torch._dynamo.mark_dynamic(x, 0)
        assert_matches(compiled(x), load(name)(x), TOLERANCE)
    assert len(graphs) == 1


@each_model
def test_export_with_a_free_batch(name):
    example = inputs(name, 2)
    free = tuple({0: torch.export.Dim.DYNAMIC} for _ in example) if takes_batch(name) else None
    exported = torch.export.export(load(name), example, dynamic_shapes=free).module()
    assert not [node for node in exported.graph.nodes if str(node.target).startswith("mnn_torch")]
    for given in (inputs(name), inputs(name, 3)):
        assert_matches(exported(*given), load(name)(*given), TOLERANCE)


@corpus.each_model(where=lambda entry: entry["name"] in OTHER_SHAPES)
def test_other_sizes_match_mnn_when_eager_compiled_and_exported(name):
    model, example, others = load(name), inputs(name), resized(name)
    expected = oracle.run(
        corpus.path(name), {s.name: x for s, x in zip(model.input_specs, others, strict=True)}
    )
    free = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis in range(x.ndim) if x.shape[axis] != y.shape[axis]}
        for x, y in zip(example, others, strict=True)
    )
    exported = torch.export.export(model, example, dynamic_shapes=free).module()
    for module in (model, exported, torch.compile(model, fullgraph=True, dynamic=True, backend="eager")):
        assert_matches(module(*others), expected, TOLERANCE)


@each_model
def test_onnx(name, tmp_path):
    model, path = load(name), tmp_path / "model.onnx"
    report = mnn_torch.export_onnx(model, path, inputs(name), progress=False)
    session, trials = onnxruntime.InferenceSession(path), [inputs(name), inputs(name, 3)]
    if name in OTHER_SHAPES and any(-1 in spec.shape for spec in model.input_specs):
        trials.append(resized(name))
    for given in trials:
        feed = {spec.name: x.numpy() for spec, x in zip(model.input_specs, given, strict=True)}
        assert_matches(session.run(list(report.outputs), feed), model(*given), TOLERANCE)
