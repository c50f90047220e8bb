"""Half precision does not reach the file, and a file that grows says why."""

import copy

import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.format import open_model, read
from tests.cases import families
from tests.saving.steps import X, layer_named, tune
from tests.support import corpus

CASTS = {
    "half": lambda source: mnn_torch.load(source).half(),
    "loaded": lambda source: mnn_torch.load(source, dtype=torch.bfloat16),
    "nested": lambda source: copy.deepcopy(nn.Sequential(mnn_torch.load(source))).to(torch.float16)[0],
    "and back": lambda source: mnn_torch.load(source).half().bfloat16().float(),
}


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("flags", [(), ("--weightQuantBits", "4")], ids=str)
def test_a_cast_model_keeps_its_records(cast, flags, classifier, tmp_path):
    report = mnn_torch.save(CASTS[cast](classifier(*flags)), tmp_path / "m.mnn")
    assert open_model(tmp_path / "m.mnn").net == open_model(classifier(*flags)).net
    assert not report.growth
    # In float32 again, the module differs from the file by the rounding that it went through.
    assert bool(report.rounded) == (report.output_error > 0) == (cast == "and back")


def test_int8_layers_keep_their_integers(tmp_path):
    cases = [case for case in families()["quantized"] if case.model().state_dict()][::3]
    assert len(cases) > 5
    for case in cases:
        mnn_torch.save(case.model(), tmp_path / "exact.mnn")
        mnn_torch.save(case.model().bfloat16(), tmp_path / "m.mnn")
        assert read((tmp_path / "m.mnn").read_bytes()) == read((tmp_path / "exact.mnn").read_bytes()), case


def test_an_edit_in_half_precision_changes_that_weight_alone(classifier, tmp_path):
    model, expected = mnn_torch.load(classifier()).half(), mnn_torch.load(classifier())
    for edited in (model, expected):
        layer_named(edited, "stem")[1].weight.data[0, 0, 0, 0] = 0.75
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert all(map(torch.equal, mnn_torch.load(tmp_path / "m.mnn").parameters(), expected.parameters()))


def test_training_before_a_cast_is_not_undone(classifier, tmp_path):
    model = tune(mnn_torch.load(classifier()), (X,)).half()
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert all(map(torch.equal, mnn_torch.load(tmp_path / "m.mnn").half().parameters(), model.parameters()))


def test_the_report_says_why_the_file_grew(classifier, tmp_path):
    source = classifier("--weightQuantBits", "4")
    model = tune(mnn_torch.load(source))
    text = repr(mnn_torch.save(model, tmp_path / "m.mnn"))
    assert f"It grew from {source.stat().st_size:,} bytes" in text
    assert "layers went from int4 to float32" in text
    assert 'weights="original"' in text
    assert not mnn_torch.save(model, tmp_path / "m.mnn", weights="original").growth


@pytest.mark.slow
@corpus.each_model(where=lambda x: x["name"] in ("ultraface-rfb320-int8-kl", "mobilenetv2-pruned-int8-ops"))
def test_a_published_int8_model_in_half_precision(name, tmp_path):
    mnn_torch.save(mnn_torch.load(corpus.path(name), dtype=torch.float16), tmp_path / "m.mnn")
    assert open_model(tmp_path / "m.mnn").net == open_model(corpus.path(name)).net
