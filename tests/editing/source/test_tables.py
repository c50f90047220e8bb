"""Every op, and every published model, as source."""

import pytest
import torch

import mnn_torch
from tests.cases import each_case
from tests.editing.source.folders import assert_lints, assert_public, rewritten
from tests.support import corpus
from tests.support.checks import assert_matches


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Linted once, when it holds the source of every case."""
    yield (path := tmp_path_factory.mktemp("source"))
    assert_lints(path)


@pytest.mark.slow
@each_case()
def test_source(case, folder):
    model = case.model()
    net, source = rewritten(model, folder / str(case))
    assert_public(source)
    for resized in {False, bool(case.resized)}:
        inputs = case.inputs(resized=resized)
        assert_matches(net(*inputs), model(*inputs), 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:layer .* combines shapes")
@corpus.each_model()
def test_published_models(name, tmp_path):
    model = mnn_torch.load(corpus.path(name), missing_weights="random")
    net, source = rewritten(model, tmp_path)
    assert_lints(tmp_path)
    assert_public(source)
    arrays = corpus.inputs(name)
    inputs = (
        [torch.from_numpy(arrays[spec.name]) for spec in model.input_specs]
        if arrays
        else model.example_inputs()
    )
    with torch.no_grad():
        assert_matches(net(*inputs), model(*inputs), 1e-4)
