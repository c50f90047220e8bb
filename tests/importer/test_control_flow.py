"""Branches and loops under tracing, and subgraphs that a file must not get away with."""

import pytest
import torch

import mnn_torch
from mnn_torch.format.schema import IfParam, OpType, StringVec, WhileParam
from mnn_torch.graph.program import Program
from tests.cases import control
from tests.support.checks import as_tuple, assert_matches
from tests.support.graphs import Graph
from tests.support.subgraphs import binary, subgraph, unary

BY_NAME = {str(case): case for case in control.CASES}
TRACED = [name for name, case in BY_NAME.items() if case.data_dependent]


def gradients(model, function, inputs):
    total = sum(y.sin().sum() for y in as_tuple(function(*inputs)) if y.is_floating_point())
    return torch.autograd.grad(total, list(model.parameters()), allow_unused=True, materialize_grads=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TRACED, "While-counted-NCHW"])
def test_compiles_whole_with_the_same_gradients(name):
    torch.compiler.reset()
    case = BY_NAME[name]
    model = case.model()
    compiled = torch.compile(model, fullgraph=True, dynamic=not case.data_dependent, backend="aot_eager")
    assert_matches(compiled(*case.inputs()), case.expected(), 1e-5)
    assert_matches(gradients(model, compiled, case.inputs()), gradients(model, model, case.inputs()), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["While-given_limit-NCHW", "While-no_steps-NCHW"])
def test_a_compiled_loop_of_no_steps_gives_its_body_no_gradient(name):
    torch.compiler.reset()
    model, (limit, x) = BY_NAME[name].model(), BY_NAME[name].inputs()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    (gradient,) = gradients(model, compiled, (torch.zeros_like(limit), x))
    assert not gradient.any()


@pytest.mark.slow
def test_inductor_does_not_write_into_the_weights_of_a_loop():
    torch.compiler.reset()
    case = BY_NAME["While-given_limit-NCHW"]
    model, untouched = case.model(), case.model()
    actual = gradients(model, torch.compile(model, fullgraph=True), case.inputs())
    assert_matches(actual, gradients(untouched, untouched, case.inputs()), 1e-5)
    assert all(map(torch.equal, model.parameters(), untouched.parameters()))
    assert torch._functorch.config.donated_buffer


@pytest.mark.slow
@pytest.mark.parametrize("name", TRACED)
def test_exported_program_follows_its_data(name):
    case = BY_NAME[name]
    exported = torch.export.export(case.model(), case.inputs(), dynamic_shapes=case.dynamic_shapes()).module()
    assert_matches(exported(*case.inputs(resized=True)), case.expected(resized=True), 1e-5)


def call(graph, name, x):
    aliases = [StringVec(), StringVec(data=["x"])]
    return graph.op(
        OpType.If, IfParam(then_graph=name, else_graph=name, aliases_inputs=aliases), graph.const(1), x
    )


def chain(depth, calls, last=lambda g: [unary(g, "SIN", "x")]):
    """Subgraphs that each call the next ``calls`` times."""
    graph = Graph()
    subgraph(graph, f"level{depth}", {"x": "float32"}, last)
    for level in range(depth):

        def build(g, below=f"level{level + 1}"):
            x = "x"
            for _ in range(calls):
                x = call(g, below, x)
            return [x]

        subgraph(graph, f"level{level}", {"x": "float32"}, build)
    return graph.file(call(graph, "level0", graph.input("x", (3,))))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (lambda: chain(2, 1, lambda g: [call(g, "level0", "x")]), "'level0' calls itself"),
        (lambda: chain(0, 1, lambda g: [call(g, "absent", "x")]), "no subgraph named 'absent'"),
        (lambda: chain(100, 1), "nested past the limit"),
        (lambda: chain(12, 8), "expanded past the limit"),
    ],
    ids=["cycle", "missing", "deep", "exponential"],
)
def test_bad_subgraphs_are_refused(file, message):
    with pytest.raises(mnn_torch.MNNError, match=message):
        mnn_torch.load(file())


def test_a_subgraph_used_twice_has_one_set_of_weights():
    model = mnn_torch.load(chain(1, 2, lambda g: [binary(g, "MUL", "x", g.const(control.WEIGHT))]))
    (weight,) = model.parameters()
    assert_matches(model(torch.ones(3)), weight**2, 1e-6)
    programs = [module for module in model.modules() if isinstance(module, Program)]
    assert {origin.graph for program in programs for origin in program.origins.values()} == {"level1"}
    assert all(node.meta.keys() == {"annotation"} for program in programs for node in program.graph.nodes)


def test_import_runs_no_loop():
    graph = Graph()
    subgraph(
        graph, "body", {"i": "int32", "go": "int32", "y": "float32"}, lambda g: ["go", unary(g, "SIN", "y")]
    )
    inputs = graph.const(2**31 - 1), graph.const(1), graph.const([1.0])
    file = graph.file(graph.op(OpType.While, WhileParam(body_graph="body"), *inputs))
    assert mnn_torch.load(file).output_specs[0].dtype == torch.float32
