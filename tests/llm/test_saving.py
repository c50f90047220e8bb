"""Saved folders in MNN's engine."""

import contextlib
import errno
import json
import os

import peft
import pytest
import torch

import mnn_torch
from mnn_torch import MNNError, llm
from mnn_torch.llm import atomic
from tests.llm import engine, folders
from tests.llm.checks import PROMPT, assert_engine_agrees, assert_near, greedy, trained


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_untouched_model_keeps_every_byte(folder, tmp_path):
    (folder / "visual.mnn").write_bytes(b"another graph")
    expected = contents(folder)
    (folder / "notes.txt").write_text("private")
    for number, model in enumerate([llm.load(folder)[0], llm.load(folder, dtype=torch.bfloat16)[0].unpack()]):
        llm.save(model, tmp_path / "new" / str(number))
        assert contents(tmp_path / "new" / str(number)) == expected


@pytest.mark.parametrize("kind", [{}, {"recurrent": True}, {"fused": True}], ids=str)
def test_an_adapter_goes_beside_the_weights(kind, tmp_path):
    before = contents(folders.build(tmp_path, **kind))
    model = trained(
        llm.load(tmp_path)[0], ["q_proj", "v_proj", "in_proj_a", "down_proj", "lm_head"], use_rslora=True
    )
    assert llm.save(model, tmp_path) < 1e-5
    assert json.loads((tmp_path / "config.json").read_text())["llm_model"] == "lora.mnn"
    assert all(contents(tmp_path)[name] == before[name] for name in ("llm.mnn", "llm.mnn.weight"))
    assert_engine_agrees(model, tmp_path)
    again = trained(llm.load(tmp_path)[0], ["q_proj"])
    llm.save(again, tmp_path)
    assert_engine_agrees(again, tmp_path)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=str)
def test_merging(options, folder, tmp_path):
    model = trained(llm.load(folder)[0], ["v_proj", "up_proj", "lm_head"], **options)
    expected = greedy(model)
    assert llm.save(model, tmp_path / "exact", merge=True, weights="float32") < 1e-5
    assert_engine_agrees(model, tmp_path / "exact")
    assert_near(engine.logits(tmp_path / "exact", PROMPT, memory="low"), expected[:1], 0.1)
    error = llm.save(model, tmp_path / "small", merge=True)
    assert 1e-4 < error < 0.5
    assert (tmp_path / "small/llm.mnn.weight").stat().st_size == (folder / "llm.mnn.weight").stat().st_size
    assert_engine_agrees(llm.load(tmp_path / "small")[0], tmp_path / "small")
    assert torch.equal(greedy(model), expected)
    merged = model.merge_and_unload()
    assert_near(greedy(merged), expected, 1e-5)
    llm.save(merged, tmp_path / "unloaded")
    assert_engine_agrees(merged, tmp_path / "unloaded")


def test_trained_norms_and_biases_stay_in_place(folder, tmp_path):
    model = llm.load(folders.build(folder, recurrent=True))[0]
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    llm.save(model, tmp_path / "out")
    assert (tmp_path / "out/llm.mnn.weight").stat().st_size == (folder / "llm.mnn.weight").stat().st_size
    assert_engine_agrees(model, tmp_path / "out")


def test_whole_layers_that_peft_trains(folder, tmp_path):
    model = trained(llm.load(folder)[0], ["q_proj"], modules_to_save=["lm_head", "norm"])
    llm.save(model, tmp_path / "out")
    assert_engine_agrees(model, tmp_path / "out")


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("weights", [None, 8])
def test_a_fully_trained_model(tied, weights, tmp_path):
    model = llm.load(folders.build(tmp_path, tied=tied))[0].unpack()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.03 * torch.randn_like(parameter)
    llm.save(model, tmp_path, weights=weights)
    assert_engine_agrees(saved := llm.load(tmp_path)[0], tmp_path)
    stored = saved.unpack().state_dict()
    for name, x in model.state_dict().items():
        if name == "embed_tokens.weight":
            assert torch.equal(stored[name], x.half().float())
        else:
            half_a_step = (x.max() - x.min()) / 510 if weights and x.ndim == 2 else 0
            assert (stored[name] - x).abs().max() <= half_a_step


def _hooked(model):
    model.model.norm.register_forward_hook(lambda module, inputs, y: 2 * y)
    return model


def _replaced(model):
    model.model.layers[0].mlp.up_proj = torch.nn.Linear(64, 97)
    return model


def _broken(model):
    model.model.norm.weight.data[0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (_hooked, "would differ"),
        (_replaced, r"up_proj.*\[97, 64\]"),
        (_broken, "'norm'.*NaN"),
        (lambda model: trained(model, ["q_proj"], use_dora=True), "merge=True"),
        (
            lambda model: peft.get_peft_model(
                model.unpack(),
                peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, num_attention_heads=1),
            ),
            "prompts",
        ),
    ],
)
def test_what_a_folder_cannot_hold_is_refused(edit, message, folder):
    before = contents(folder.parent)
    with pytest.raises(MNNError, match=f"not saved: .*{message}"):
        llm.save(edit(llm.load(folder)[0]), folder)
    assert contents(folder.parent) == before


def test_a_full_disk_leaves_the_old_folder(folder, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, model = contents(folder.parent), trained(llm.load(folder)[0])
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(MNNError, match="No space left"):
        llm.save(model, folder)
    assert contents(folder.parent) == before


@pytest.mark.parametrize("swaps", [True, False])
def test_other_files_in_the_target_stay(swaps, folder, monkeypatch):
    (folder / "runs").mkdir()
    (folder / "runs/log.txt").write_text("mine")
    (folder / "config.json").chmod(0o600)
    if not swaps:
        monkeypatch.setattr(atomic.ctypes, "CDLL", lambda name: None)
    with contextlib.chdir(folder):
        llm.save(trained(llm.load(".")[0]), ".")
        assert os.path.exists("lora.mnn")
    assert (folder / "runs/log.txt").read_text() == "mine"
    assert (folder / "config.json").stat().st_mode & 0o777 == 0o600
    assert list(folder.parent.iterdir()) == [folder]


def test_no_other_models_configuration_is_overwritten(folder, tmp_path):
    model = llm.load(folder)[0]
    model.save_pretrained(tmp_path / "checkpoint")
    with pytest.raises(MNNError, match="not an MNN model's"):
        llm.save(model, tmp_path / "checkpoint")
    with pytest.raises(MNNError, match=r"mnn_torch\.llm\.save"):
        model.save_pretrained(folder)


def test_plain_save_never_moves_tied_embeddings(folder):
    expected = engine.logits(folder, PROMPT)
    try:
        mnn_torch.save(mnn_torch.load(folder / "llm.mnn"), folder / "llm.mnn")
    except MNNError as error:
        assert "llm.save" in str(error)
    assert_near(engine.logits(folder, PROMPT), expected)
