"""Saving any module, source, pieces and quantising, on a second device. TF32 is left at its default."""

import runpy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import mnn_torch
from mnn_torch import ops
from mnn_torch.checking.precision import full_precision
from tests.support.checks import assert_matches

from .models import classifier, classifier_file, images


@pytest.mark.slow
def test_save_of_any_module(device, tmp_path):
    body = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), ops.Resize(1.5, 2), nn.Conv2d(16, 4, 3)
    module, x = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)).eval(), images(2)
    expected = module(x)
    mnn_torch.save(module.to(device), tmp_path / "model.mnn", (x.to(device),))
    assert all(weight.device == device for weight in module.state_dict().values())
    assert_matches(mnn_torch.load(tmp_path / "model.mnn")(x), expected, 1e-5)


@pytest.mark.slow
def test_save_of_preprocessing_and_an_imported_model(device, tmp_path):
    process = ops.ImageProcess(
        (12, 10), matrix="letterbox", wrap="zero", normal=1 / 255, output_layout="NCHW"
    )
    pipeline, x = nn.Sequential(process, classifier()), torch.randint(256, (1, 36, 20, 3), dtype=torch.uint8)
    expected = pipeline(x)
    mnn_torch.save(pipeline.to(device), tmp_path / "model.mnn", (x.to(device),))
    assert_matches(mnn_torch.load(tmp_path / "model.mnn")(x), expected, 1e-4)


def test_source_is_the_cpus_and_runs_on_the_device(device, tmp_path):
    ours, theirs = (
        mnn_torch.to_source(classifier(place), tmp_path / name)
        for place, name in ((device, "device"), ("cpu", "cpu"))
    )
    assert ours.read_text() == theirs.read_text()
    net = runpy.run_path(str(ours))["Net"]()
    net.load_state_dict(load_file(ours.with_name("weights.safetensors")))
    with full_precision():
        assert_matches(net.to(device)(images(1).to(device)), classifier()(images(1)), 1e-5)


def test_pieces_join_up_and_are_saved(device, exact, tmp_path):
    front = mnn_torch.load(classifier_file(), outputs=["body"], device=device)
    back = mnn_torch.load(classifier_file(), inputs=["body"], device=device)
    middle, expected = front(images(2).to(device)), classifier()(images(2))
    assert_matches(back(middle), expected, 1e-5)
    mnn_torch.save(back, tmp_path / "back.mnn")
    assert_matches(mnn_torch.load(tmp_path / "back.mnn")(middle.cpu()), expected, 1e-5)
