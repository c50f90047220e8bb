"""What each release stored still opens. ``python -m scripts.store_release`` adds a release's files."""

import pkgutil
from pathlib import Path

import pytest
import torch

import mnn_torch
from tests import oracle
from tests.checks import assert_matches

RELEASES = sorted((Path(__file__).parent / "stored").iterdir())
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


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
def test_every_name_that_a_pickle_may_hold_is_still_there(folder):
    for name in (folder / "names.txt").read_text().split():
        assert callable(pkgutil.resolve_name(name))
