"""The functions and commands that take a model, given one on a second device. TF32 is left at its default."""

import importlib.util

import numpy as np
import pytest
import torch

import mnn_torch
from mnn_torch import cli
from mnn_torch.checking.metrics import relative_error
from tests.support.checks import assert_matches

from .models import classifier, classifier_file, images


def needs(*packages):
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"it needs {missing}")


def nudged(model):
    with torch.no_grad():
        model.body.weight.mul_(1.25)
    return model


@pytest.mark.parametrize("weights", [None, "fp16", 8])
def test_save_writes_the_cpus_file_and_report(device, weights, tmp_path):
    ours, theirs = (
        mnn_torch.save(nudged(classifier(place)), tmp_path / name, weights=weights)
        for place, name in ((device, "device.mnn"), ("cpu", "cpu.mnn"))
    )
    assert (tmp_path / "device.mnn").read_bytes() == (tmp_path / "cpu.mnn").read_bytes()
    assert ours.output_error == pytest.approx(theirs.output_error, rel=0.02, abs=1e-6)
    assert torch.backends.cudnn.allow_tf32


def test_replace_head_then_save(device, tmp_path):
    model, x = classifier(device), images(2)
    head = mnn_torch.replace_head(model, 3)
    assert head.weight.device == device
    mnn_torch.save(model, tmp_path / "three.mnn")
    saved = mnn_torch.load(tmp_path / "three.mnn")(x)
    assert saved.shape == (2, 3, 1, 1)
    assert_matches(saved, model.cpu()(x), 1e-6)


@needs("MNN")
def test_compare_blames_no_correct_layer(device):
    model = classifier(device)
    result = mnn_torch.compare(model, images(1), tolerance=2e-5)
    assert result.passed, result
    assert torch.backends.cudnn.allow_tf32
    assert mnn_torch.compare(nudged(model), images(1)).first_divergence.name == "body"


@needs("onnx", "onnxruntime", "onnxscript")
@pytest.mark.slow
def test_export_onnx_leaves_the_model_where_it_is(device, tmp_path):
    model = classifier(device)
    report = mnn_torch.export_onnx(model, tmp_path / "model.onnx", images(1).to(device), progress=False)
    assert max(report.errors.values()) < 1e-5
    assert model.head.weight.device == device


def test_summary_is_the_cpus(device):
    assert str(mnn_torch.summary(classifier(device))) == str(mnn_torch.summary(classifier()))


def test_the_run_command(device, exact, tmp_path):
    (tmp_path / "model.mnn").write_bytes(classifier_file())
    np.save(tmp_path / "x.npy", images(1).numpy())
    paths = [str(tmp_path / name) for name in ("model.mnn", "x.npy", "out.npz")]
    assert not cli.main(["run", *paths[:2], "-o", paths[2], "--device", device.type])
    assert_matches(np.load(paths[2])["head"], classifier()(images(1)), 1e-5)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.float16])
def test_errors_are_measured_on_the_host(device, dtype):
    actual, expected = torch.tensor([[1, 3], [1, 4]], dtype=dtype).to(device)
    assert relative_error(actual, expected) == 0.25
