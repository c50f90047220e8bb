"""The rows of the case table in ONNX Runtime, a family to a file: each export has a high fixed cost."""

import warnings
from dataclasses import replace

import onnxruntime
import pytest
import torch
from torch import nn

from mnn_torch.graph.traits import Trait, has
from tests.cases import each_case, families
from tests.support.checks import as_tuple, assert_matches

pytestmark = pytest.mark.slow


class Together(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.models = nn.ModuleList(case.model() for case in cases)

    def forward(self, inputs):
        return [as_tuple(model(*given)) for model, given in zip(self.models, inputs, strict=True)]


def assert_same(case, actual, expected, tolerance):
    assert [x.shape for x in actual] == [x.shape for x in expected]
    if not any(has(kind, Trait.RANDOM) for kind in case.op_types):
        assert_matches(actual, expected, tolerance)


@torch.no_grad()
def check(cases):
    module, inputs = Together(cases).eval(), [case.inputs() for case in cases]
    free = [case.dynamic_shapes() or tuple({} for _ in case.arrays()) for case in cases]
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(module, (inputs,), dynamo=True, dynamic_shapes=(free,), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for given in (inputs, [case.inputs(resized=bool(case.resized)) for case in cases]):
        arrays = [x.numpy() for group in given for x in group]
        feed = {port.name: x for port, x in zip(session.get_inputs(), arrays, strict=True)}
        actual = iter(session.run(None, feed))
        for case, expected in zip(cases, module(given), strict=True):
            try:
                assert_same(case, [next(actual) for _ in expected], expected, max(case.tolerance, 1e-5))
            except AssertionError as error:
                raise AssertionError(str(case)) from error


def is_exported(case):
    return not case.parity_only and "export" not in case.gaps and "onnx" not in case.gaps


ROWS = {
    name: [x for x in cases if is_exported(x) and not x.data_dependent] for name, cases in families().items()
}


@pytest.mark.parametrize("family", [name for name in ROWS if ROWS[name]])
def test_family(family):
    check(ROWS[family])


def test_data_dependent_rows():
    rows = [case for cases in families().values() for case in cases if case.data_dependent]
    if not (rows := [replace(case, resized=None) for case in rows if is_exported(case)]):
        pytest.skip("the families picked have none")
    check(rows)


@each_case(lambda case: "onnx" in case.gaps and not case.parity_only)
def test_onnx(case):
    """Only the known gaps, which are tried alone."""
    check([case])
