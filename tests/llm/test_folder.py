"""Folders as users have them: linked, incomplete, mixed up, or with paths that lead elsewhere."""

import json
import re

import pytest
import torch

from mnn_torch import MNNError, llm
from mnn_torch.llm import folder as reading
from tests.llm import folders
from tests.llm.checks import greedy

FILES = [
    "config.json",
    "llm_config.json",
    "llm.mnn",
    "llm.mnn.weight",
    "tokenizer.mtok",
    "embeddings_bf16.bin",
]


@pytest.mark.parametrize("name", FILES)
def test_a_missing_or_short_file_is_named(name, tmp_path):
    path = folders.build(tmp_path, tied=False) / name
    data = path.read_bytes()
    for content in (
        data[: len(data) // 2],
        b"",
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
        None,
    ):
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(MNNError, match=f"^{re.escape(str(path))}: "):
            llm.load(tmp_path)


@pytest.mark.parametrize("name", ["llm.mnn.weight", "llm_config.json"])
@pytest.mark.parametrize("other", [{"bits": 8}, {"recurrent": True}], ids=str)
def test_another_models_file_is_named(name, other, folder, tmp_path):
    (folder / name).write_bytes((folders.build(tmp_path / "other", **other) / name).read_bytes())
    with pytest.raises(MNNError, match=f"{name}: "):
        llm.load(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_size": 32},
        {"hidden_size": "64"},
        {"attn_scale": float("nan")},
        {"sampler_type": "gredy"},
        {"attention_type": "mix", "sliding_window": 2},
        {"tie_embeddings": 3},
    ],
)
def test_a_wrong_setting_is_named(settings, tmp_path):
    with pytest.raises(MNNError, match=f"llm_config.json: '{next(iter(settings))}'"):
        llm.load(folders.build(tmp_path, **settings))


@pytest.mark.parametrize("key", ["llm_model", "llm_weight", "llm_config", "tokenizer_file", "context_file"])
@pytest.mark.parametrize("path", ["../outside", "..\\outside", "{}/outside", "link"])
def test_paths_never_leave_the_folder(key, path, folder, tmp_path):
    (tmp_path / "outside").write_text("{}")
    (folder / "link").symlink_to(tmp_path / "outside")
    with pytest.raises(MNNError, match=r"inside the folder|leaves the folder"):
        llm.load(folders.configure(folder, **{key: path.format(tmp_path)}))


def test_a_hugging_face_snapshot(folder, tmp_path, monkeypatch):
    expected = greedy(llm.load(folder)[0])
    (folder / "llm.mnn").rename(folder / "own_name.mnn")
    folders.configure(folder, llm_model="own_name.mnn", base_dir="/elsewhere/")
    snapshot, blobs = tmp_path / "snapshots/main", tmp_path / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(blobs / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    monkeypatch.setattr(reading, "_LARGEST_COPIED", 1000)  # As large files are, these are mapped.
    model, _ = llm.load(snapshot / "config.json")
    assert torch.equal(greedy(model), expected)
    stored = {path: path.read_bytes() for path in blobs.iterdir()}
    llm.save(model, snapshot)
    model.model.lm_head.matrix.codes.zero_()
    assert {path: path.read_bytes() for path in blobs.iterdir()} == stored
    assert "base_dir" not in json.loads((snapshot / "config.json").read_text())
    assert torch.equal(greedy(llm.load(snapshot)[0]), expected)


def test_a_link_that_the_model_does_not_need_is_not_copied(folder, tmp_path):
    (tmp_path / "private").write_text("secret")
    for name in "embeddings_bf16.bin", "visual.mnn", "LICENSE":
        (folder / name).symlink_to(tmp_path / "private")
    llm.save(llm.load(folders.configure(folder, top_k=3.0))[0], tmp_path / "out")
    assert all(path.read_bytes() != b"secret" for path in (tmp_path / "out").iterdir())


def test_the_older_list_of_offsets(folder):
    expected = greedy(llm.load(folder)[0])
    *numbers, _ = json.loads((folder / "llm_config.json").read_text())["tie_embeddings"].values()
    folders.configure(folder, "llm_config.json", tie_embeddings=[*numbers, 1])
    assert torch.equal(greedy(llm.load(folder)[0]), expected)
