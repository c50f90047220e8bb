"""What each release stored still opens. ``python -m scripts.store_release`` adds a release's files."""

import io
import lzma
import pickle
from pathlib import Path

import pytest
import torch

import mnn_torch
from tests.support import oracle
from tests.support.checks import assert_matches

RELEASES = sorted((Path(__file__).parents[1] / "stored").iterdir())
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
each_archive = pytest.mark.parametrize("stem", ["work", "cases"])


def examples(folder, stem):
    content = lzma.decompress((folder / f"{stem}.pt.xz").read_bytes())
    return torch.load(io.BytesIO(content), weights_only=False)


def assert_gives_stored_result(name, model, example):
    try:
        assert_matches(model(*example["inputs"]), example["expected"], example["tolerance"])
    except Exception as error:
        error.add_note(f"in the stored example {name}")
        raise


@each_release
def test_files_checkpoints_and_pickles_give_mnns_result(folder, tmp_path):
    x = torch.rand(1, 3, 8, 12)
    expected = oracle.run(folder / "model.mnn", {"x": x})
    model = mnn_torch.load(folder / "model.mnn")
    assert_matches(model(x), expected, 1e-4)

    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
    model.load_state_dict(torch.load(folder / "state.pt"))
    assert_matches(model(x), expected, 1e-4)

    pickled = torch.load(folder / "model.pt", weights_only=False)
    assert_matches(pickled(x), expected, 1e-4)
    mnn_torch.save(pickled, tmp_path / "again.mnn")
    assert_matches(oracle.run(tmp_path / "again.mnn", {"x": x}), expected, 0)


@each_release
@each_archive
def test_pickles_run_and_save(folder, stem, tmp_path):
    for name, example in examples(folder, stem).items():
        model = example["model"]
        assert_gives_stored_result(name, model, example)
        assert_gives_stored_result(name, pickle.loads(pickle.dumps(model)), example)
        assert example["state"].keys() <= model.state_dict().keys()
        if example["saved"]:
            assert mnn_torch.summary(model).parameters == sum(x.numel() for x in model.parameters())
            mnn_torch.save(model, tmp_path / "again.mnn")
            assert_gives_stored_result(name, mnn_torch.load(tmp_path / "again.mnn"), example)
            assert_gives_stored_result(name, mnn_torch.load(example["saved"]), example)


@each_release
@each_archive
def test_checkpoints_load_whole(folder, stem):
    for name, example in examples(folder, stem).items():
        if example["file"]:
            model = mnn_torch.load(example["file"])
            if "head" in example:
                mnn_torch.replace_head(model, example["head"])
            model.load_state_dict(example["state"])
            assert_gives_stored_result(name, model, example)


@each_release
def test_a_pickled_model_takes_a_batch(folder):
    for example in examples(folder, "work").values():
        (x,), (y,) = example["inputs"], example["expected"]
        assert_matches(example["model"](torch.cat([x, x, x])), torch.cat([y, y, y]), example["tolerance"])


@each_release
def test_a_nested_model_goes_on_training_with_its_optimizer(folder):
    example = examples(folder, "work")["nested"]
    model, (x,) = example["model"], example["inputs"]
    model(x).square().sum().backward()
    example["optimizer"].step()
    assert_matches(model(x), example["stepped"], 1e-4)


@each_release
def test_every_name_that_a_pickle_may_hold_is_still_there(folder):
    for line in (folder / "names.txt").read_text().split():
        assert callable(pickle.Unpickler(io.BytesIO()).find_class(*line.split(":")))
