"""The fused ops of MNN after 3.6.1, against the same model without them in 3.6.1's engine."""

import pytest

import mnn_torch
from mnn_torch import llm
from mnn_torch.format import MNNError, read, write
from mnn_torch.format.schema import OpType
from tests.llm import engine, folders
from tests.llm.checks import PROMPT, assert_near, greedy


@pytest.fixture
def fused(tmp_path):
    return folders.build(tmp_path / "fused", fused=True, recurrent=True, tied=False)


def test_they_import_and_are_saved_so_that_the_engine_runs_them(fused, tmp_path):
    plain = folders.build(tmp_path / "plain", recurrent=True, tied=False)
    net = read((fused / "llm.mnn").read_bytes())
    assert {OpType.FusedLinear, OpType.GatedRMSNorm} < {op.type for op in net.oplists}
    expected = engine.logits(plain, PROMPT, 4)
    model, other = llm.load(fused)[0], llm.load(plain)[0]
    assert_near(greedy(model), expected)
    layers = [{name for name, _ in m.named_modules() if "proj" in name} for m in (model, other)]
    assert layers[0] == layers[1]
    mnn_torch.save(mnn_torch.load(fused / "llm.mnn"), fused / "llm.mnn")
    assert_near(engine.logits(fused, PROMPT, 4), expected)


@pytest.mark.parametrize("kind", [OpType.FusedLinear, OpType.GatedRMSNorm, OpType.LinearAttention])
def test_one_with_a_missing_input_is_named(kind, fused):
    net = read((fused / "llm.mnn").read_bytes())
    op = next(op for op in net.oplists if op.type == kind)
    op.input_indexes = op.input_indexes[1:]
    with pytest.raises(MNNError, match=f"{kind.name} '.*': expected . inputs"):
        mnn_torch.load(write(net))
