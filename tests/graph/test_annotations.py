"""Each node knows its op, layout and shape."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import mnn_torch
from mnn_torch.format import schema as s
from mnn_torch.format.schema import DataFormat, OpType
from mnn_torch.graph.annotations import annotation, annotations
from tests.support.graphs import Graph


@pytest.fixture
def model():
    g = Graph()
    x = g.input("x", [1, 5, 7, 3], "NHWC")
    pack = s.TensorConvertInfo(source=DataFormat.NHWC, dest=DataFormat.NC4HW4)
    x = g.op(OpType.ConvertTensor, pack, x, name="packed")
    common = s.Convolution2DCommon(input_count=3, output_count=6, relu=True)
    table = s.Convolution2D(common=common, weight=np.ones(18, np.float32), bias=np.ones(6, np.float32))
    x = g.op(OpType.Convolution, table, x, name="conv")
    return mnn_torch.load(g.file(g.op(OpType.TanH, None, x, name="y")))


EXPECTED = [
    ("Input", None, ("x",), "NHWC", (1, 5, 7, 3)),
    ("ConvertTensor", 1, ("packed",), "NC4HW4", (1, 3, 5, 7)),
    ("Convolution", 2, ("conv",), "NC4HW4", (1, 6, 5, 7)),
    ("TanH", 3, ("y",), "NC4HW4", (1, 6, 5, 7)),
]


def described(notes):
    return [note[:5] for note in notes if note.tensors]


@pytest.mark.parametrize(
    "clone", [lambda m: m, copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_annotations_survive_copies_and_pickles(model, clone):
    assert described(map(annotation, clone(model).graph.nodes)) == EXPECTED


def test_missing_annotations_are_recovered(model):
    for node in model.graph.nodes:
        node.meta.clear()
    assert described(annotations(model).values()) == EXPECTED


def test_shapes_follow_inputs_and_edits(model):
    assert described(annotations(model, [torch.rand(1, 2, 4, 3)]).values())[-1][-1] == (1, 6, 2, 4)
    assert described(map(annotation, model.graph.nodes)) == EXPECTED
    model.conv = torch.nn.Conv2d(3, 2, 1)
    assert described(annotations(model).values())[-1][-1] == (1, 2, 5, 7)


def test_a_pickle_of_the_first_release_gets_the_annotations_of_its_file():
    folder = Path(__file__).parents[1] / "stored" / "0.1.0"
    old, new = torch.load(folder / "model.pt", weights_only=False), mnn_torch.load(folder / "model.mnn")
    found, expected = (
        {name: (x.layout == "NHWC", x.shape) for x in annotations(m).values() for name in x.tensors}
        for m in (old, new)
    )
    shared = found.keys() & expected.keys()
    assert len(shared) > len(expected) / 2
    assert {name: found[name] for name in shared} == {name: expected[name] for name in shared}
