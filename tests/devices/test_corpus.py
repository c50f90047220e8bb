"""Published models on a second device, against the CPU. ``importer/test_corpus`` ties the CPU to MNN."""

import pytest
import torch

import mnn_torch
from mnn_torch.checking.metrics import rounds_activations
from tests.support import corpus
from tests.support.checks import assert_matches

from .backends import BACKENDS, REAL, second_device


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*memory order")
@corpus.each_model()
@torch.no_grad()
def test_published_model_matches_the_cpu(name, exact):
    model = mnn_torch.load(corpus.path(name), missing_weights="random")
    inputs = {key: torch.tensor(x) for key, x in corpus.inputs(name).items()}
    expected, tolerance = model.run(inputs), corpus.MANIFEST[name].get("tolerance") or 1e-4
    if rounds_activations(model):  # A real device's float layers sum in another order, which moves a step.
        tolerance = 0.1 if REAL else 0
    for backend in BACKENDS:
        with second_device(backend) as device:
            actual = model.to(device).run({key: x.to(device) for key, x in inputs.items()})
            assert all(x.device == device for x in actual.values())
            assert_matches(actual, expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", corpus.CASES or [pytest.param("", marks=corpus.needs_corpus)])
@torch.no_grad()
def test_converted_case_matches_its_source(name, exact):
    file, inputs, expected = corpus.case(name)
    model = mnn_torch.load(file)
    for backend in BACKENDS:
        with second_device(backend) as device:
            given = {spec.name: torch.tensor(inputs[spec.name]).to(device) for spec in model.input_specs}
            actual = model.to(device).run(given)
            assert_matches([actual[key] for key in expected], expected, corpus.CASES[name]["tolerance"])
