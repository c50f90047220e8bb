"""Wherever a save stops, the path holds one whole model."""

import itertools
import os
import shutil

import pytest

import mnn_torch
from tests.saving.steps import X, tune
from tests.support import oracle
from tests.support.checks import assert_matches

STEPS = [(os, "replace"), (os, "fsync"), (os, "truncate"), (shutil, "copyfileobj")]


def watch_steps(monkeypatch, action):
    """Call ``action`` before and after each thing that a save does to the disk."""
    for owner, name in STEPS:
        real = getattr(owner, name)

        def step(*args, real=real):
            action()
            result = real(*args)
            action()
            return result

        monkeypatch.setattr(owner, name, step)


@pytest.fixture(params=[(), ("--saveExternalData",)], ids=["one-file", "side-file"])
def over_source(request, classifier, tmp_path):
    """A tuned model, the path of its source, and what the old and the new model give."""
    shutil.copytree(classifier(*request.param).parent, tmp_path / "source")
    path = tmp_path / "source/model.mnn"
    model = tune(mnn_torch.load(path), rate=0.05)
    return model, path, oracle.run(path, {"x": X}), model(X)


def test_a_kill_at_any_step_leaves_the_old_model_and_then_the_new(over_source, tmp_path, monkeypatch):
    model, path, old, new = over_source
    snapshots = []
    with monkeypatch.context() as patch:
        watch_steps(
            patch, lambda: snapshots.append({x.name: x.read_bytes() for x in path.parent.glob("*.mnn*")})
        )
        mnn_torch.save(model, path)
    committed = [files["model.mnn"] != snapshots[0]["model.mnn"] for files in snapshots]
    assert committed == sorted(committed)
    assert committed[-1]
    for files, is_new in zip(snapshots, committed, strict=True):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        assert_matches(oracle.run(tmp_path / "model.mnn", {"x": X}), new if is_new else old, 1e-5)
        assert_matches(mnn_torch.load(tmp_path / "model.mnn")(X), new if is_new else old, 1e-5)
    assert len(snapshots[-1].get("model.mnn.weight", "")) == len(snapshots[0].get("model.mnn.weight", ""))


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_any_step_leaves_a_whole_model_and_no_litter(failure, over_source, monkeypatch):
    model, path, old, new = over_source
    files = {x: x.read_bytes() for x in path.parent.iterdir()}
    for failing in itertools.count():
        for file, content in files.items():
            file.write_bytes(content)
        clock = itertools.count()

        def fail(clock=clock, failing=failing):
            if next(clock) == failing:
                raise failure

        with monkeypatch.context() as patch:
            watch_steps(patch, fail)
            try:
                saved = bool(mnn_torch.save(model, path))
            except (mnn_torch.MNNError, KeyboardInterrupt):
                saved = False
        assert set(path.parent.iterdir()) == set(files)
        assert_matches(mnn_torch.load(path)(X), old if path.read_bytes() == files[path] else new, 1e-5)
        assert not saved or path.read_bytes() != files[path]
        if next(clock) <= failing:
            break
    assert failing >= 4
