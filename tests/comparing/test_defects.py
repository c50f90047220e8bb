"""Where MNN is broken, a comparison says so, and points to a page that lists the case."""

import re
from pathlib import Path

import pytest
import torch

import mnn_torch
from mnn_torch import cli
from mnn_torch.comparing.defects import DEFECTS, known_defect
from mnn_torch.comparing.recording import Recording
from mnn_torch.format import read, schema
from mnn_torch.format.schema import OpType
from tests.cases import attention, convolution, padding, ranking, space
from tests.cases.elementwise import arithmetic
from tests.cases.movement import slicing
from tests.cases.quantized import annotated, int8
from tests.support.graphs import Graph

FAMILIES = annotated, convolution, arithmetic, int8, padding, ranking, slicing, space, attention
ROWS = {str(case): case for family in FAMILIES for case in family.CASES}
CATALOGUE = Path(__file__).parents[2] / "ops"
WRONG_IN_MNN = {
    "Attention-unmasked-NCHW": "masks the future",
    "BinaryOp-LESS-negative-NCHW": "bits of floats",
    "BinaryOp-annotated-MAXIMUM-NC4HW4": "output's scale",
    "Convolution-annotated-4-bit-NC4HW4": "4-bit",
    "Dilation2D-pad-NCHW": "every item but the first",
    "Padding-EDGE-every-axis-NCHW": "outer axes",
    "SpaceToBatchND-odd-NCHW": "misplaces blocks",
    "StridedSlice-before-start-NCHW": "wraps around",
    "TopKV2-ties-NCHW": "another order",
}


@pytest.mark.slow
@pytest.mark.parametrize("row", WRONG_IN_MNN)
def test_a_divergence_gets_its_cause(row):
    result = mnn_torch.compare(ROWS[row].file, ROWS[row].inputs())
    assert WRONG_IN_MNN[row] in result.first_divergence.cause
    assert repr(result).endswith(result.first_divergence.cause)


def cause(graph, y, *inputs):
    return mnn_torch.compare(graph.file(y), inputs).first_divergence.cause


@pytest.mark.slow
def test_a_comparison_that_broadcasts_floats_gets_its_cause():
    graph, table = Graph(), schema.BinaryOp(op_type=schema.BinaryOpOperation.GREATER)
    y = graph.op(OpType.BinaryOp, table, graph.input("a", (4, 1)), graph.input("b", (1, 5)))
    assert "broadcasts" in cause(graph, y, -torch.arange(1.0, 5)[:, None], -torch.arange(1.0, 6)[None])


@pytest.mark.slow
def test_a_scatter_that_adds_integers_gets_its_cause():
    graph, table = Graph(), schema.BinaryOp(op_type=schema.BinaryOpOperation.ADD)
    x, updates = (graph.input(name, (3,), dtype="int32") for name in "xu")
    y = graph.op(OpType.ScatterElements, table, x, graph.const([2, 0, 1]), updates)
    assert "bits of integers" in cause(graph, y, *torch.tensor([[-1, 5, -7], [4, -2, 3]], dtype=torch.int32))


@pytest.mark.parametrize("row", ["Int8ToFloat-int8-input-NC4HW4", "Pooling-annotated-other-grid-NC4HW4"])
def test_handing_tensors_to_and_from_mnn_adds_no_error(row):
    assert mnn_torch.compare(ROWS[row].file, ROWS[row].inputs()).passed


@pytest.mark.parametrize("family", [padding, space, attention], ids=lambda family: family.__name__)
def test_an_op_that_mnn_gets_right_has_no_defect(family):
    for case in (case for case in family.CASES if case.reference is None):
        model = case.model()
        outputs = [spec.name for spec in model.output_specs]
        trace = Recording(read(case.file), model.input_specs, case.inputs(), outputs)
        assert not any(map(known_defect, trace.steps.values())), str(case)


@pytest.mark.parametrize("page", DEFECTS)
def test_each_defect_is_about_ops_on_its_page(page):
    text = (CATALOGUE / f"{page}.md").read_text()
    kinds = {kind for types, _, _ in DEFECTS[page] for kind in types.split()}
    assert kinds <= mnn_torch.supported_ops()
    assert [kind for kind in kinds if not re.search(rf"\b{kind}\b", text)] == []


@pytest.mark.slow
def test_a_crash_is_reported_with_its_layer(tmp_path, capsys):
    graph = Graph()
    y = graph.op(OpType.TanH, None, graph.input("x", (2, 6, 3, 5)))
    y, _ = graph.op(OpType.Slice, schema.Slice(axis=1), y, name="halves", outputs=2)
    (tmp_path / "m.mnn").write_bytes(graph.file(graph.op(OpType.Sigmoid, None, y)))
    assert cli.main(["compare", str(tmp_path / "m.mnn")]) == 2
    assert re.search(r"at Slice layer 'halves', MNN crashed.*ops/movement.md", capsys.readouterr().err)
