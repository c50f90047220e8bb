"""What shows whether the first axis of an input that is no image counts samples or steps."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mnn_torch
from mnn_torch import cli
from mnn_torch.format.schema import OpType, WhileParam
from tests.cases.control import conditional
from tests.model.test_batches import singles
from tests.support import corpus, oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph
from tests.support.subgraphs import binary, size_of, subgraph, unary


class Network(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.linear = nn.Conv1d(1, 2, 3, padding=1), nn.Linear(6, 6)
        self.lstm, self.gru, self.function = nn.LSTM(2, 3), nn.GRU(6, 3), function
        self.register_buffer("table", torch.rand(1, 6))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def converted(function, folder, *flags, length=1, **options):
    torch.manual_seed(0)
    network, given = Network(function), {"x": torch.rand(length, 6)}
    return network, oracle.convert_torch(network, given, folder / "model.mnn", *flags, **options)


def with_free_length(function, folder):
    """The converter stores the length as 1, and without the flag would write a recurrence of one step."""
    return converted(function, folder, "--useOriginRNNImpl", length=2, dynamic_axes={"x": {0: "time"}})


def attend(x):
    return (x @ x.transpose(-1, -2)).softmax(-1) @ x


def steps(x):
    return x.reshape(-1, 3, 2).transpose(0, 1)


SAMPLES = {
    "convolution": lambda m, x: m.conv((x - x.mean())[:, None]).flatten(1),
    "before-the-mean": lambda m, x: (y := m.conv(x[:, None])) / y.abs().max(),
    "pooling": lambda m, x: F.max_pool1d((x / x.max())[:, None], 2),
    "attention": lambda m, x: attend((x - x.mean()).reshape(-1, 3, 2)),
    "own-row": lambda m, x: torch.stack([x, m.linear(x)], 2)[torch.arange(1), x.argmax(1)],
    "scatter": lambda m, x: torch.zeros(1, 6).scatter(1, *x.topk(2)[::-1]),
    "table": lambda m, x: m.table.gather(1, x.topk(2).indices),
    "fixed-shape": lambda m, x: m.linear(x).reshape(1, 3, 2).softmax(1),
    "joined-to-one": lambda m, x: torch.cat([m.table, x], 1) - x.mean(),
    "recurrent-batch": lambda m, x: m.lstm(steps(x - x.mean()))[0][-1],
}
SEQUENCES = {
    "attention": lambda m, x: attend(m.linear(x)[None]).mean(1),
    "convolution": lambda m, x: m.conv(x.mean(1)[None, None]).flatten(1),
    "lstm": lambda m, x: m.lstm(torch.cat([m.table, x])[:, None, :2])[0][-1],
    "gru": lambda m, x: m.gru(x[:, None])[0].mean(0),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_graph_shows_samples(name, tmp_path):
    network, path = converted(SAMPLES[name], tmp_path)
    model, x = mnn_torch.load(path), torch.randn(3, 6)
    assert_matches(model(x), singles(network, x), 1e-4)
    assert model(x[:0]).shape == (0, *model(x).shape[1:])


@pytest.mark.parametrize("name", SEQUENCES)
def test_the_graph_shows_a_sequence(name, tmp_path):
    network, path = with_free_length(SEQUENCES[name], tmp_path)
    x = torch.randn(5, 6)
    assert_matches(mnn_torch.load(path)(x), network(x), 1e-4)
    assert_matches(mnn_torch.load(path, batching="samples")(x[:3]), singles(network, x), 1e-4)


@pytest.mark.parametrize(("shift", "mode"), [(0, "graph"), (1, "either")])
def test_an_arange_of_the_batch_that_picks_each_samples_own_row_mixes_nothing(shift, mode, tmp_path):
    def pick(m, x):
        return x[(torch.arange(x.size(0))[:, None] + shift) % x.size(0), torch.arange(2, 5)]

    network, path = converted(pick, tmp_path, length=2, dynamic_axes={"x": {0: "batch"}})
    model, x = mnn_torch.load(path), torch.randn(3, 6)
    assert model.batching.modes == (((0,), mode),)
    if not shift:
        assert_matches(model(x), network(x), 0)


def test_clips_of_free_length_that_are_reshaped_to_one_row_are_samples(tmp_path):
    free = {"dynamic_axes": {"x": {1: "length"}}}
    network, path = converted(lambda m, x: m.conv(x.reshape(1, 1, -1)).flatten(1), tmp_path, **free)
    x = torch.randn(3, 9)
    assert_matches(mnn_torch.load(path)(x), singles(network, x), 1e-4)


@pytest.mark.parametrize("name", ["short-table", "assignment"])
def test_what_only_looks_like_a_fixed_batch_is_not_read_as_samples(name, tmp_path):
    def short_table(m, x):
        return torch.cat([x, m.linear.weight[: x.size(0)]], 1)

    def assignment(m, x):
        y = x.cumsum(0)[None].clone()
        y[:, :, :2] = x[None, :, 4:]
        return y

    _, path = with_free_length(short_table if name == "short-table" else assignment, tmp_path)
    with pytest.raises(mnn_torch.InputError, match="the two results differ"):
        mnn_torch.load(path)(torch.randn(3, 6))


def counted(graph, x):
    def body(inner):
        row = inner.op(OpType.GatherV2, None, "x", "step", inner.const(0))
        return ["go", unary(inner, "SIN", binary(inner, "ADD", "h", row)), "x"]

    subgraph(graph, "body", {"step": "int32", "go": "int32", "h": "float32", "x": "float32"}, body)
    inputs = size_of(graph, x, 0), graph.const(1), graph.const(np.zeros((1, 3))), x
    return graph.op(OpType.While, WhileParam(body_graph="body"), *inputs, outputs=2)


@pytest.mark.parametrize("loop", [counted, conditional])
def test_a_trip_count_is_a_sequence(loop):
    graph, x = Graph(), torch.randn(5, 3)
    file = graph.file(*loop(graph, graph.input("x", (1, 3))))
    assert_matches(mnn_torch.load(file)(x), oracle.run(file, {"x": x}), 1e-4)


def test_readings_that_agree_run_though_the_graph_combines_samples(tmp_path):
    network, path = converted(lambda m, x: (m.linear(x) - x.max()).softmax(1), tmp_path)
    model, x = mnn_torch.load(path), torch.randn(3, 6)
    assert_matches(model(x), singles(network, x), 1e-4)
    assert_matches(torch.compile(model, backend="eager")(x), singles(network, x), 1e-4)
    with pytest.raises(mnn_torch.InputError, match="a trace cannot compare"):
        model.to("meta")(x.to("meta"))


def test_frames_that_meet_a_convolution_and_then_a_recurrence_are_ambiguous(tmp_path):
    _, path = with_free_length(lambda m, x: m.gru(m.conv(x[:, None]).mean(1, keepdim=True))[0], tmp_path)
    with pytest.raises(mnn_torch.InputError, match="the two results differ"):
        mnn_torch.load(path)(torch.randn(3, 6))


def test_rows_pair_with_another_inputs_rows_where_they_fit():
    graph = Graph()
    file = graph.file(binary(graph, "MUL", graph.input("x", (1, 2)), graph.input("y", (5, 2))))
    model, x, y = mnn_torch.load(file), torch.randn(5, 2), torch.randn(5, 2)
    assert_matches(model(x, y), oracle.run(file, {"x": x, "y": y}), 1e-6)
    assert_matches(model(x[:3], y), torch.cat([row * y for row in x[:3]]), 1e-6)
    assert_matches(mnn_torch.load(file, batching="samples")(x, y), torch.cat([row * y for row in x]), 1e-6)


def test_an_empty_batch_has_gradients(tmp_path):
    _, path = converted(SAMPLES["fixed-shape"], tmp_path)
    model, x = mnn_torch.load(path), torch.randn(0, 6, requires_grad=True)
    model(x).sum().backward()
    assert x.grad.shape == (0, 6)
    assert not any(weight.grad.any() for weight in model.parameters())


@corpus.needs_corpus
@pytest.mark.parametrize("name", ["llama_q4", "lfm2_conv", "old002_unfused"])
def test_a_language_model_reads_its_tokens_as_a_sequence(name):
    path, count = corpus.FOLDER / "llm" / name / "llm.mnn", 5
    mask = torch.full((count, count), -1e9).triu(1)[None, None]
    last = torch.zeros(2, 2, 1, 0, 2, 32) if name.startswith("old") else torch.tensor([-1])
    inputs = torch.randn(count, 1, 128), mask, torch.arange(count)[None], last
    with torch.no_grad():
        assert_matches(mnn_torch.load(path)(*inputs), mnn_torch.load(path, batching="graph")(*inputs), 0)


def test_the_command_line_takes_a_reading(tmp_path, capsys):
    network, path = converted(lambda m, x: m.linear(x).softmax(0), tmp_path)
    np.save(tmp_path / "x.npy", x := torch.randn(3, 6))
    command = ["run", str(path), str(tmp_path / "x.npy"), "-o", str(tmp_path / "y.npz")]
    assert cli.main(command) != 0
    assert "Softmax layer" in capsys.readouterr().err
    assert cli.main([*command, "--batching", "graph"]) == 0
    assert_matches(dict(np.load(tmp_path / "y.npz")), network(x), 1e-5)
