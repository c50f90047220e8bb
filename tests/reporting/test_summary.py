import io
import json

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import mnn_torch
from mnn_torch.format.schema import OpType
from tests.model.test_model import chain, conv
from tests.support import corpus, oracle
from tests.support.graphs import Graph


def test_counts_equal_those_of_the_source_model(tmp_path):
    layers = nn.Conv2d(3, 6, 3), nn.Conv2d(6, 6, 3, groups=6), nn.ConvTranspose2d(6, 4, 2, 2), nn.Flatten()
    network, x = nn.Sequential(*layers, nn.Linear(4 * 10 * 14, 5)), torch.rand(1, 3, 9, 11)
    with FlopCounterMode(display=False) as counter:
        network(x)
    summary = mnn_torch.summary(mnn_torch.load(oracle.convert_torch(network, {"x": x}, tmp_path / "m.mnn")))
    assert summary.flops == counter.get_total_flops()
    assert summary.parameters == sum(summary.layer_parameters) == sum(p.numel() for p in network.parameters())


def test_names_are_escaped():
    summary = mnn_torch.summary(chain(["<script>", "[red]\x1b[2J"], input_name="<b>\n"))
    assert "\x1b" not in repr(summary)
    assert r"[red]\x1b[2J" in repr(summary)
    assert "<script>" not in summary._repr_html_()
    assert "<b>" not in summary._repr_html_()
    assert "&lt;script&gt;" in summary._repr_html_()


def test_a_file_that_cannot_be_imported_is_described_up_to_the_gap():
    graph = Graph()
    x = conv(graph, graph.input("x", (1, 3, 5, 6)), "before", outputs=4)
    conv(graph, graph.op(OpType.StringSplit, None, x, name="gap"), "after", inputs=4)
    found = json.loads(json.dumps(mnn_torch.summary(io.BytesIO(graph.file())).to_dict()))
    assert found["unsupported"] == {"StringSplit": ["gap"]}
    assert [[x["shape"] for x in layer["outputs"]] for layer in found["layers"]] == [[[1, 4, 5, 6]], [], []]
    assert [layer["parameters"] for layer in found["layers"]] == [16, 0, 15]
    assert found["problem"].startswith("unsupported ops")


@corpus.each_model(where=lambda entry: entry["weights"] == "none")
def test_weightless_files_have_shapes_and_flops(name):
    summary = mnn_torch.summary(corpus.path(name))
    assert all(layer.outputs for layer in summary.layers)
    assert summary.flops > 1e7
    assert "no weights" in repr(summary)
