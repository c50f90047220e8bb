"""The private parts of torch's tracing still do what saving needs of them."""

import pytest
import sympy
import torch
from torch import nn
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx

from mnn_torch.saving.tracing import internals

aten = torch.ops.aten
X = torch.ones(4, 2)


def test_untraced():
    def add_constant(x):
        with internals.untraced():
            constant = torch.ones(2).exp()
        return x + constant

    assert aten.exp.default not in {node.target for node in make_fx(add_constant)(X).graph.nodes}


def test_replacing_kernels():
    with internals.replacing_kernels({"gru_cell": lambda *_: X}):
        assert nn.GRUCell(2, 2)(X) is X
    assert nn.GRUCell(2, 2)(X) is not X


def test_ops_their_schemas_and_decompositions():
    assert isinstance(aten.add, internals.OpOverloadPacket)
    assert [x.name for x in internals.schema(aten.add.Tensor).arguments] == ["self", "other", "alpha"]
    table = internals.all_decompositions()
    assert aten.silu.default in table
    assert all(isinstance(op, internals.OpOverload) for op in table)


def test_floor_division():
    assert internals.FloorDiv(n := sympy.Symbol("n", integer=True), 2).subs(n, 7) == 3


def test_shape_env():
    program = export(nn.ReLU(), (X,), dynamic_shapes=({0: Dim("n", max=9)},))
    assert [bounds.upper for bounds in internals.shape_env(program).var_to_range.values()] == [9]


def test_violates_constraints():
    with pytest.raises(RuntimeError) as raised:
        export(nn.Linear(2, 2), (X,), dynamic_shapes=({1: Dim("n")},))
    assert internals.violates_constraints(raised.value)
    assert not internals.violates_constraints(RuntimeError("Constraints violated"))


def test_forgetting_new_sizes():
    @torch.library.custom_op("mnn_torch_tests::count", mutates_args=())
    def count(x: torch.Tensor) -> torch.Tensor:
        return x.nonzero().sum()

    @count.register_fake
    def _(x):
        with internals.forgetting_new_sizes():
            return x.nonzero().sum()

    counter = type("Counter", (nn.Module,), {"forward": staticmethod(lambda x: count(x))})()
    assert export(counter, (X,)).module()(X) == count(X)
