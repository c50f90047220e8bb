"""The generic tests, which every row of the case table gets."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import mnn_torch
from mnn_torch.format import read
from tests.cases import each_case, families
from tests.support import oracle
from tests.support.checks import as_tuple, assert_matches


def runs_own_code(case):
    return not case.parity_only


def is_static(case):
    return not case.parity_only and not case.data_dependent


@each_case()
def test_parity(case):
    model = case.model()
    assert_matches(model(*case.inputs()), case.expected(), case.tolerance)
    if case.resized:
        assert_matches(model(*case.inputs(resized=True)), case.expected(resized=True), case.tolerance)


@each_case(lambda case: runs_own_code(case) and not case.straight_through and case.is_differentiable)
def test_gradients(case):
    model = case.model().double()
    names, weights = list(dict(model.named_parameters())), tuple(model.parameters())

    def function(*tensors):
        state = dict(zip(names, tensors, strict=False))
        outputs = as_tuple(torch.func.functional_call(model, state, tensors[len(names) :]))
        return tuple(x for x in outputs if x.is_floating_point())

    tensors = (*weights, *case.inputs(torch.float64, requires_grad=True))
    assert gradcheck(function, tensors, fast_mode=True)
    assert gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
@each_case(runs_own_code)
def test_low_precision(case, dtype):
    """The same rounded weights and inputs give nearly what they give in float32."""
    model, inputs = case.model().to(dtype), case.inputs(dtype)
    actual = as_tuple(model(*inputs))
    assert all(x.dtype == dtype for x in actual if x.is_floating_point())
    expected = model.float()(*(x.float() if x.is_floating_point() else x for x in inputs))
    assert_matches(actual, expected, 8 * torch.finfo(dtype).eps)


@each_case(runs_own_code)
def test_non_contiguous(case):
    model, inputs = case.model(), case.inputs()
    strided = [torch.stack([x, x], -1).permute(*reversed(range(x.ndim + 1))).contiguous()[0] for x in inputs]
    actual = as_tuple(model(*(x.permute(list(reversed(range(x.ndim)))) for x in strided)))
    assert all(x.is_contiguous() for x in actual)
    assert_matches(actual, model(*inputs), 1e-5)


@each_case(lambda case: is_static(case) and case.arrays())
def test_vmap(case):
    model, first = case.model(), case.inputs()
    second = [x * 0.75 if x.is_floating_point() else x for x in first]
    actual = torch.vmap(model)(*map(torch.stack, zip(first, second, strict=True)))
    expected = map(torch.stack, zip(as_tuple(model(*first)), as_tuple(model(*second)), strict=True))
    assert_matches(actual, list(expected), 1e-5)


@pytest.mark.slow
@each_case(is_static)
def test_compile(case):
    torch.compiler.reset()
    model = case.model()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_matches(compiled(*case.inputs()), model(*case.inputs()), 1e-5)


@pytest.mark.slow
@each_case(is_static)
def test_export(case):
    model, inputs = case.model(), case.inputs()
    others = case.inputs(resized=True) if case.resized else inputs
    exported = torch.export.export(model, inputs, dynamic_shapes=case.dynamic_shapes()).module()
    assert_matches(exported(*others), model(*others), 1e-5)


@each_case(runs_own_code)
def test_pickle(case):
    model = case.model()
    restored = pickle.loads(pickle.dumps(model))
    assert list(restored.state_dict()) == list(model.state_dict())
    assert_matches(restored(*case.inputs()), model(*case.inputs()), 0)


@each_case()
def test_write_back(case, tmp_path):
    """Saved unchanged, the file holds what it held. With other weights, it computes what the module does."""
    model, path = case.model(), tmp_path / "saved.mnn"
    mnn_torch.save(model, path)
    assert read(path.read_bytes()) == read(case.file)
    if weights := list(model.parameters()):
        with torch.no_grad():
            for weight in weights:
                weight.mul_(1 + torch.rand_like(weight) / 8)
        report = mnn_torch.save(model, path)
        expected = mnn_torch.load(path)(*case.inputs())
        if report.rounded:  # A layer that computes in int8 keeps its integers.
            assert {weight.storage for weight in report.rounded} <= {layer.storage for layer in model.layers}
            assert all("int" in weight.storage for weight in report.rounded)
            assert torch.cosine_similarity(model(*case.inputs()).flatten(), expected.flatten(), 0) > 0.999
        else:
            assert_matches(model(*case.inputs()), expected, 1e-5)
        if case.reference is None:
            inputs = {spec.name: x for spec, x in zip(model.input_specs, case.inputs(), strict=True)}
            assert_matches(expected, oracle.run(path, inputs), case.tolerance)


def test_every_op_that_mnn_runs_is_supported():
    runnable = set(Path(__file__).with_name("runnable_ops.txt").read_text().split())
    assert len(runnable) == 141
    assert runnable <= mnn_torch.supported_ops()


def test_every_supported_op_has_a_case():
    covered = {kind.name for cases in families().values() for case in cases for kind in case.op_types}
    assert mnn_torch.supported_ops() <= covered
