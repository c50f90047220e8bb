"""Published models against MNN, and converted cases against their source frameworks."""

import numpy as np
import pytest
import torch

import mnn_torch
from tests import corpus
from tests.checks import assert_matches


def run(model, arrays):
    with torch.no_grad():
        return model.run({spec.name: torch.tensor(arrays[spec.name]) for spec in model.input_specs})


@corpus.each_model("basic", "advanced")
def test_float_model_matches_mnn(name):
    actual, expected = run(mnn_torch.load(corpus.path(name)), corpus.inputs(name)), corpus.mnn_outputs(name)
    assert list(actual) == list(expected)
    assert_matches(actual, expected, corpus.MANIFEST[name]["tolerance"])


@corpus.each_model("int8")
def test_int8_model_matches_mnn(name):
    actual = run(mnn_torch.load(corpus.path(name)), corpus.inputs(name))
    for key, wanted in corpus.mnn_outputs(name).items():
        assert actual[key].shape == wanted.shape
        cosine = torch.cosine_similarity(actual[key].flatten(), torch.tensor(wanted).flatten(), dim=0)
        assert cosine >= corpus.MANIFEST[name]["min_cosine"]


@corpus.each_model(where=lambda entry: entry["weights"] == "none")
def test_weightless_model_runs_only_with_random_weights(name):
    with pytest.raises(mnn_torch.MNNError, match='missing_weights="random"'):
        mnn_torch.load(corpus.path(name))
    model = mnn_torch.load(corpus.path(name), missing_weights="random")
    for x in run(model, corpus.inputs(name)).values():
        assert x.numel()
        assert np.isfinite(x.numpy()).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", corpus.CASES or [pytest.param("", marks=corpus.needs_corpus)])
def test_converted_case(name):
    file, inputs, expected = corpus.case(name)
    actual = run(mnn_torch.load(file), inputs)
    assert_matches([actual[key] for key in expected], expected, corpus.CASES[name]["tolerance"])
