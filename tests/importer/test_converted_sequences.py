"""Recurrent networks, branches, loops and sequences, converted by MNN and checked against their source."""

import copy
import pickle
from functools import cache

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.ops.recurrent import Recurrence
from tests.cases.case import floats
from tests.support import oracle
from tests.support.checks import as_tuple, assert_matches

pytestmark = pytest.mark.slow

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 6, batch_first=True),
    "bilstm": lambda: nn.LSTM(5, 6, num_layers=2, batch_first=True, bidirectional=True),
    "gru": lambda: nn.GRU(5, 6, batch_first=True, bidirectional=True),
}
SHAPES = (2, 4, 5), (3, 7, 5)
each_layer = pytest.mark.parametrize("kind", LAYERS)
each_form = pytest.mark.parametrize("native", [False, True], ids=["loop", "native"])

HEADER = '<ir_version: 8, opset_import: ["": 17]>'
GRAPHS = {
    "if": """(float[2, n] x) => (float[2, n] y) {
        zero = Constant <value = float {0}> ()
        sum = ReduceSum <keepdims = 0> (x)
        positive = Greater (sum, zero)
        y = If (positive) <then_branch = yes () => (float[2, n] a) { a = Tanh (x) },
                           else_branch = no () => (float[2, n] b) { b = Mul (x, sum) }>
    }""",
    "loop": """(float[2, n] x) => (float[2, n] y, float[k, 2, n] steps) {
        limit = Constant <value = int64 {40}> ()
        go = Constant <value = bool {1}> ()
        y, steps = Loop (limit, go, x) <body = step (int64 i, bool c, float[2, n] h)
                                                 => (bool more, float[2, n] next, float[2, n] row) {
            next = Add (h, x)
            row = Sin (next)
            size = ReduceSumSquare <keepdims = 0> (next)
            bound = Constant <value = float {100}> ()
            more = Less (size, bound)
        }>
    }""",
    "sequence": """(float[2, n] x) => (float[2, m] y, float[2, 1] z) {
        columns = SplitToSequence <axis = 1> (x)
        first = Constant <value = int64 {0}> ()
        z = SequenceAt (columns, first)
        doubled = Add (x, x)
        longer = SequenceInsert (columns, doubled)
        shorter = SequenceErase (longer, first)
        y = ConcatFromSequence <axis = 1> (shorter)
    }""",
    "sequence_in_loop": """(float[2, n] x) => (float[k, 2, n] y) {
        limit = Constant <value = int64 {3}> ()
        go = Constant <value = bool {1}> ()
        start = SequenceConstruct (x)
        last, all = Loop (limit, go, x, start) <body = f (int64 i, bool c, float[2, n] h, seq(float[2, n]) s)
                                          => (bool more, float[2, n] next, seq(float[2, n]) longer) {
            more = Identity (c)
            next = Cos (h)
            longer = SequenceInsert (s, next)
        }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
    }""",
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @cache
    def convert(kind, native):
        torch.manual_seed(0)
        source, path = LAYERS[kind](), tmp_path_factory.mktemp(kind) / "model.mnn"
        flags, axes = ["--useOriginRNNImpl"] * native, {"x": {0: "batch", 1: "steps"}}
        return source, oracle.convert_torch(source, {"x": sample(0)}, path, *flags, dynamic_axes=axes)

    return convert


def sample(index):
    return torch.tensor(floats(*SHAPES[index]))


def flat(result):
    return result[0], *as_tuple(result[1])


def loss(outputs):
    return sum((y * torch.tensor(floats(*y.shape))).sum() for y in outputs)


def sorted_values(tensors):
    """The converter reorders gates and splits directions, but keeps every number."""
    return torch.cat([x.flatten() for x in tensors]).sort().values


@each_form
@each_layer
def test_layer_matches_torch(converted, kind, native):
    source, path = converted(kind, native)
    model = mnn_torch.load(path)
    assert any(isinstance(module, Recurrence) for module in model.modules()) != native
    for candidate in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for x in map(sample, range(2)):
            assert_matches(candidate(x), flat(source(x)), 1e-5)


@each_form
@pytest.mark.parametrize("kind", ["lstm", "bilstm"])
def test_lstm_gradients_match_torch(converted, kind, native):
    source, path = converted(kind, native)
    model, x = mnn_torch.load(path), sample(1).requires_grad_()
    theirs = [w for name, w in source.named_parameters() if name.startswith("weight")]
    ours = [w for w in model.parameters() if w.numel() >= theirs[0].numel()]
    expected = torch.autograd.grad(loss(flat(source(x))), [x, *theirs])
    actual = torch.autograd.grad(loss(model(x)), [x, *ours])
    assert_matches(actual[0], expected[0], 1e-4)
    # Pair the weights by value, and then their gradients must pair up too.
    orders = [torch.cat([w.flatten() for w in weights]).argsort() for weights in (ours, theirs)]
    assert_matches(sorted_values(ours), sorted_values(theirs), 0)
    gradients = [torch.cat([g.flatten() for g in found[1:]]) for found in (actual, expected)]
    assert_matches(gradients[0][orders[0]], gradients[1][orders[1]], 1e-4)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_loop_reads_no_tensor_back(converted, kind):
    source, path = converted(kind, False)
    x = sample(1)
    expected = flat(source(x))
    on_meta = mnn_torch.load(path, device="meta")(x.to("meta"))
    assert [y.shape for y in on_meta] == [y.shape for y in expected]
    assert_matches([y[1] for y in torch.vmap(mnn_torch.load(path))(torch.stack([-x, x]))], expected, 1e-5)


@pytest.mark.parametrize(("kind", "native"), [("lstm", False), ("gru", False), ("lstm", True)])
def test_layer_exports_with_free_sizes(converted, kind, native):
    source, path = converted(kind, native)
    free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(mnn_torch.load(path), (sample(0),), dynamic_shapes=(free,)).module()
    assert_matches(exported(sample(1)), flat(source(sample(1))), 1e-5)


@pytest.mark.parametrize("dynamic", [False, True], ids=["unrolled", "scanned"])
def test_compiled_lstm_has_the_same_gradients(converted, dynamic):
    torch.compiler.reset()
    model, x = mnn_torch.load(converted("lstm", False)[1]), sample(1)
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    actual, expected = (torch.autograd.grad(loss(f(x)), list(model.parameters())) for f in (compiled, model))
    assert_matches(actual, expected, 1e-4)


def convert_graph(text, folder):
    onnx.save(onnx.parser.parse_model(f"{HEADER} main {text}"), folder / "model.onnx")
    path = oracle.convert(folder / "model.onnx", folder / "model.mnn")
    return onnxruntime.InferenceSession(folder / "model.onnx"), path


@pytest.mark.parametrize("name", GRAPHS)
def test_graph_matches_onnx_runtime(name, tmp_path):
    session, path = convert_graph(GRAPHS[name], tmp_path)
    model = mnn_torch.load(path)
    for candidate in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for x in (floats(2, 3, low=0.1), -floats(2, 5, low=0.1)):
            assert_matches(candidate(torch.tensor(x)), session.run(None, {"x": x}), 1e-5)


def test_streaming_lstm_has_example_inputs_that_fit(tmp_path):
    """The signal's length is free, and so is the batch, which is the second axis of the states."""
    w, r = (", ".join(map(str, floats(12 * n).tolist())) for n in (2, 3))
    session, path = convert_graph(
        f"""(float[n, t, 2] x, float[1, n, 3] h0, float[1, n, 3] c0)
        => (float[t, 1, n, 3] y, float[1, n, 3] h, float[1, n, 3] c)
        <float[1, 12, 2] w = {{{w}}}, float[1, 12, 3] r = {{{r}}}> {{
            steps = Transpose <perm = [1, 0, 2]> (x)
            y, h, c = LSTM <hidden_size = 3> (steps, w, r, "", "", h0, c0)
        }}""",
        tmp_path,
    )
    model = mnn_torch.load(path)
    inputs = {spec.name: x for spec, x in zip(model.input_specs, model.example_inputs(), strict=True)}
    assert_matches(model.run(inputs), session.run(None, {k: x.numpy() for k, x in inputs.items()}), 1e-5)


def test_lstm_with_other_activations_runs_as_a_plain_loop(tmp_path):
    w, r = (", ".join(map(str, floats(12 * n).tolist())) for n in (2, 3))
    session, path = convert_graph(
        f"""(float[4, n, 2] x) => (float[4, 1, n, 3] y, float[1, n, 3] h, float[1, n, 3] c)
        <float[1, 12, 2] w = {{{w}}}, float[1, 12, 3] r = {{{r}}}> {{
            y, h, c = LSTM <hidden_size = 3, activations = ["Sigmoid", "Relu", "Tanh"]> (x, w, r)
        }}""",
        tmp_path,
    )
    model = mnn_torch.load(path)
    assert not any(isinstance(module, Recurrence) for module in model.modules())
    for x in (floats(4, 1, 2), floats(4, 5, 2)):
        assert_matches(model(torch.tensor(x)), session.run(None, {"x": x}), 1e-5)
    assert mnn_torch.load(path, device="meta")(torch.empty(4, 5, 2, device="meta"))[0].shape == (4, 1, 5, 3)
