"""Learned scalars are parameters, and the constants of formulas are not."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.importer.learning.numbers import is_formula
from tests.importer.learning.nets import after_a_layer, noise, stepped
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.subgraphs import binary, unary

FORMULAS = [
    0.5,
    1e-5,
    1 / 6,
    0.16667,
    1 / 255,
    127.5,
    0.044715,
    1.702,
    32**-0.5,
    0.176777,
    768**0.5,
    64**-0.25,
]
FORMULAS += [math.pi, 2 * math.pi, math.sqrt(2 / math.pi), math.sqrt(0.5), 1 / math.log(10), math.log(100)]


def is_key(value, name):
    graph, x = after_a_layer()
    model = mnn_torch.load(graph.file(binary(graph, "MUL", x, graph.const([value], name=name))))
    return len(model.state_dict()) == 3


@pytest.mark.parametrize("value", FORMULAS)
def test_the_constant_of_a_formula_is_no_parameter(value):
    assert not is_key(value, "Const12")
    assert not is_key(-value, "alpha")


@pytest.mark.parametrize(
    ("value", "name", "expected"),
    [
        (0.73105860, "Const12", True),
        (0.73105860, "onnx::Mul_31", True),
        (0.73105860, "/block/Constant_output_0", False),
        (0.73105860, "model/block/mul/y", False),
        (0.8317, "Const12", False),
        (0.8317, "offset", True),
        (1.0, "learnable_affine_block_3.w_0", True),
        (0.0, "head.bias", True),
    ],
)
def test_digits_and_names_tell_what_was_learned(value, name, expected):
    assert is_key(value, name) == expected


def test_few_learned_numbers_pass_for_formulas():
    assert np.mean([is_formula(x) for x in noise(2000)]) < 0.015


def test_the_scales_around_a_rounding_stay_constants():
    graph, x = after_a_layer()
    codes = unary(graph, "ROUND", binary(graph, "MUL", x, graph.const(43.178234, name="Const1")))
    y = binary(graph, "MUL", codes, graph.const(0.023159817, name="Const2"))
    assert len(mnn_torch.load(graph.file(y)).state_dict()) == 2


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Parameter(torch.randn(4))
        self.a, self.b, self.c = (nn.Parameter(torch.randn(shape)) for shape in (1, (), 1))

    def forward(self, x):
        return ((self.conv(x).tanh() * self.a + self.b).tanh().mean((2, 3)) * self.head).sum(1) / 3 + self.c


def test_scalars_get_the_source_models_gradients_and_are_saved(tmp_path):
    network, x, path = Affine(), torch.rand(1, 3, 6, 7), tmp_path / "m.mnn"
    model = stepped(mnn_torch.load(oracle.convert_torch(network, {"x": x}, path)), x)
    assert len(model.state_dict()) == len(stepped(network, x).state_dict())
    assert_matches(model(x), network(x), 1e-5)
    mnn_torch.save(model, path)
    assert_matches(oracle.run(path, {"x": x}), network(x), 1e-5)


def test_a_checkpoint_without_scalars_gets_the_files_but_a_partial_one_does_not():
    graph, x = after_a_layer()
    y = binary(
        graph,
        "ADD",
        binary(graph, "MUL", x, graph.const([0.5], name="gain")),
        graph.const([2.0], name="bias"),
    )
    outer = nn.Sequential(model := stepped(mnn_torch.load(graph.file(y))))
    state, tuned = outer.state_dict(), model.gain.item()
    outer.load_state_dict({"0.stem.bias": state["0.stem.bias"]}, strict=False)
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.gain"):
        outer.load_state_dict({name: x for name, x in state.items() if name != "0.gain"})
    assert model.gain.item() == tuned != 0.5
    outer.load_state_dict({name: x for name, x in state.items() if "stem" in name})
    assert (model.gain.item(), model.bias.item()) == (0.5, 2.0)


@pytest.mark.parametrize(
    ("value", "name", "operation"), [(1e-5, "blocks.0.ls1.gamma", "MUL"), (-4.59512, "head.bias", "ADD")]
)
def test_a_named_vector_that_still_holds_one_number_trains(value, name, operation):
    def loaded(name):
        graph, x = after_a_layer()
        vector = graph.const(np.full((3, 1, 1), value), name=name)
        return mnn_torch.load(graph.file(binary(graph, operation, x, vector)))

    model, anonymous = stepped(loaded(name)), loaded("Const12")
    vector = model.get_parameter(name.replace(".", "_"))
    assert len(anonymous.state_dict()) == 2
    assert (vector != value).all()
    model.load_state_dict(anonymous.state_dict())  # The keys of 0.1.0.
    assert (vector == value).all()
