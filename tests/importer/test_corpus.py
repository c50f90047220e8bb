"""Published models against MNN, and converted cases against their source frameworks."""

import numpy as np
import pytest
import torch

import mnn_torch
from mnn_torch.format import open_model
from tests.support import corpus, oracle
from tests.support.checks import assert_matches


def run(model, arrays):
    with torch.no_grad():
        return model.run({spec.name: torch.tensor(arrays[spec.name]) for spec in model.input_specs})


READS_STALE_MEMORY = "wechat-qr-superres-caffe"


@corpus.each_model("basic", "advanced", where=lambda entry: entry["name"] != READS_STALE_MEMORY)
def test_float_model_matches_mnn(name):
    actual, expected = run(mnn_torch.load(corpus.path(name)), corpus.inputs(name)), corpus.mnn_outputs(name)
    assert list(actual) == list(expected)
    assert_matches(actual, expected, corpus.MANIFEST[name]["tolerance"])


@corpus.each_model(where=lambda entry: entry["name"] == READS_STALE_MEMORY)
def test_model_that_reads_past_a_tensor_matches_mnn_up_to_there(name):
    """Its last op adds a 447 x 447 image to a 448 x 448 one. MNN disagrees with itself on the rest."""
    with pytest.warns(UserWarning, match="memory order"):
        (actual,) = run(mnn_torch.load(corpus.path(name)), corpus.inputs(name)).values()
    ((key, expected),) = corpus.mnn_outputs(name).items()
    defined, tolerance = 447 * 447, corpus.MANIFEST[name]["tolerance"]
    assert actual.shape == expected.shape
    assert_matches(actual.flatten()[:defined], expected.ravel()[:defined], tolerance)
    net = open_model(corpus.path(name)).net
    operands = [net.tensor_name[index] for index in net.oplists[-1].input_indexes]
    again = oracle.run(corpus.path(name), corpus.inputs(name), [*operands, key])[key]
    assert not (np.abs(again - expected).ravel()[defined:] <= 100 * tolerance).all()  # It may hold NaN.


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
