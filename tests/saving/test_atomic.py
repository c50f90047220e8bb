"""Wherever a save stops, the path holds one whole model."""

import itertools
import os
import shutil
import stat

import pytest
from torch import nn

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


def test_a_link_that_reads_its_targets_side_file_stays_whole(classifier, tmp_path, monkeypatch):
    source = classifier("--saveExternalData")
    (path := tmp_path / "latest.mnn").symlink_to(source)
    model, old, seen = tune(mnn_torch.load(path), rate=0.05), oracle.run(source, {"x": X}), []
    with monkeypatch.context() as patch:
        watch_steps(patch, lambda: seen.append((path.is_symlink(), mnn_torch.load(path)(X))))
        mnn_torch.save(model, path)
    for is_old, found in seen:
        assert_matches(found, old if is_old else model(X), 1e-5)
    assert not path.is_symlink()
    assert_matches(oracle.run(source, {"x": X}), old, 0)


@pytest.mark.parametrize("had_side_file", [False, True])
def test_a_replaced_file_keeps_its_mode_and_owner_and_so_does_its_side_file(
    had_side_file, classifier, tmp_path
):
    model, path = mnn_torch.load(classifier()), tmp_path / "m.mnn"
    mnn_torch.save(model, path, side_file=had_side_file)
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    path.chmod(0o440)
    report = mnn_torch.save(tune(model), path, side_file=True)
    found = [file.stat() for file in tmp_path.iterdir()]
    assert [(x.st_mode & 0o7777, x.st_uid, x.st_gid) for x in found] == [(0o440, *owner)] * 2
    assert sum(x.st_size for x in found) == report.size


@pytest.mark.parametrize("name", ["m.mnn", "m.mnn.weight"])
@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink("gone", path)])
def test_only_a_regular_file_is_replaced(name, make, classifier, tmp_path):
    def entries():
        """All but the time of access, which moves when a link is followed."""
        found = [file.lstat() for file in tmp_path.iterdir()]
        return [(*x[: stat.ST_ATIME], x.st_mtime_ns, x.st_ctime_ns) for x in found]

    make(tmp_path / name)
    before = entries()
    with pytest.raises(mnn_torch.MNNError, match=r"not a regular file|a directory"):
        mnn_torch.save(mnn_torch.load(classifier()), tmp_path / "m.mnn", side_file=True)
    assert entries() == before


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_side_file_of_the_source_is_not_overwritten(wrapped, classifier, tmp_path):
    shutil.copytree(classifier("--saveExternalData").parent, folder := tmp_path / "source")
    (tmp_path / "link").symlink_to(folder)
    model, before = mnn_torch.load(folder / "model.mnn"), (folder / "model.mnn.weight").read_bytes()
    for place in (folder, tmp_path / "link"):
        with pytest.raises(mnn_torch.MNNError, match="holds the weights of"):
            mnn_torch.save(nn.Sequential(model) if wrapped else model, place / "model.mnn.weight", (X,))
    assert (folder / "model.mnn.weight").read_bytes() == before
