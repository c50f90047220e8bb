"""Folders from MNN's exporter, against what its engine gave for them."""

import json
import unicodedata

import numpy as np
import pytest
import torch

from mnn_torch import llm
from tests.llm.checks import (
    assert_batch_equals_single_runs,
    assert_engine_agrees,
    assert_near,
    greedy,
    trained,
)
from tests.support.corpus import FOLDER, needs_corpus

FOLDERS = sorted(FOLDER.glob("llm/*/")) if FOLDER else []
pytestmark = [needs_corpus, pytest.mark.slow]
each_folder = pytest.mark.parametrize("exported", FOLDERS, ids=lambda folder: folder.name)


@each_folder
def test_logits_and_greedy_tokens(exported):
    expected = np.load(exported / "expected.npz")
    for graph, prefix in ("llm.mnn", ""), ("lora.mnn", "lora_"):
        if (exported / graph).exists():
            model, _ = llm.load(exported, graph=graph)
            ids = expected["prompt_ids"].tolist()
            assert_near(model(torch.tensor([ids])).logits[0, -1], expected[f"{prefix}logits"].reshape(-1))
            assert greedy(model, ids, 16).argmax(1).tolist() == expected[f"{prefix}greedy_ids"].tolist()
    assert_near(greedy(llm.load(exported)[0], ids, 16), expected["step_logits"])
    assert_batch_equals_single_runs(model)


@each_folder
def test_token_ids_and_chat_text(exported):
    expected, (_, tokenizer) = (
        json.loads((exported / "expected_tokens.json").read_bytes()),
        llm.load(exported),
    )
    composes = tokenizer.backend_tokenizer.normalizer is not None  # As the source does, and MNN does not.
    for row in expected["encodings"]:
        if not composes or unicodedata.is_normalized("NFC", row["text"]):
            assert tokenizer.encode(row["text"]) == row["ids"]
            assert tokenizer.decode(row["ids"]) == row["text"]
    chat = [{"role": "user", "content": expected["user"]}]
    assert tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) == expected["chat"]


@each_folder
def test_the_engine_runs_what_is_saved(exported, tmp_path):
    model, _ = llm.load(exported)
    llm.save(model, tmp_path)
    for name in ("llm.mnn", "llm.mnn.weight", "config.json", "llm_config.json"):
        assert (tmp_path / name).read_bytes() == (exported / name).read_bytes()
    runs = not model.source.interface.one_at_a_time
    if runs:
        assert_engine_agrees(model, tmp_path)
    before, model = greedy(model), trained(model)
    assert (greedy(model) - before).abs().max() > 0.01 * before.abs().max()
    llm.save(model, tmp_path)
    assert (tmp_path / "llm.mnn.weight").read_bytes() == (exported / "llm.mnn.weight").read_bytes()
    assert_near(greedy(llm.load(tmp_path)[0]), greedy(model))
    if runs:
        assert_engine_agrees(model, tmp_path)
