"""Files whose free sizes cannot all be equal still get example inputs that fit."""

import numpy as np
import pytest
import torch

import mnn_torch
from mnn_torch.format.schema import Axis, Convolution2D, Convolution2DCommon, OpType, Reshape
from tests.cases.case import floats
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph


def convolve(graph, x, channels, kernel=1):
    common = Convolution2DCommon(input_count=channels, output_count=2, kernel_x=kernel, kernel_y=kernel)
    table = Convolution2D(common=common, weight=floats(2 * channels * kernel**2), bias=np.zeros(2))
    return graph.op(OpType.Convolution, table, x)


def free_channels(graph):
    return convolve(graph, graph.input("x", (1, -1, -1, -1), "NC4HW4"), 6, kernel=3)


def free_features(graph):
    rows = graph.op(OpType.Reshape, Reshape(dims=(-1, 79, 1, 1)), graph.input("x", (1, -1, -1), "NC4HW4"))
    return convolve(graph, rows, 79)


def signal_and_state(graph):
    """The batch is the state's second axis."""
    x, state = graph.input("x", (1, 1, -1, -1), "NC4HW4"), graph.input("state", (1, -1, 3))
    joined = graph.op(OpType.Concat, Axis(axis=0), state, graph.const(floats(1, 1, 3)))
    return convolve(graph, x, 1, kernel=3), joined


@pytest.mark.parametrize("build", [free_channels, free_features, signal_and_state])
def test_example_inputs_fit(build):
    graph = Graph()
    outputs = build(graph)
    file = graph.file(*([outputs] if isinstance(outputs, str) else outputs))
    model = mnn_torch.load(file)
    inputs = {spec.name: x for spec, x in zip(model.input_specs, model.example_inputs(), strict=True)}
    assert_matches(model.run(inputs), oracle.run(file, inputs), 1e-5)


def test_an_unknown_rank_points_to_input_shapes():
    graph = Graph()
    file = graph.file(graph.op(OpType.Sigmoid, None, graph.input("x", ())))
    x = torch.zeros(2, 5)
    with pytest.raises(mnn_torch.InputError, match="load with input_shapes="):
        mnn_torch.load(file)(x)
    assert_matches(mnn_torch.load(file, input_shapes={"x": x.shape})(x), oracle.run(file, {"x": x}), 1e-5)
