"""``chat``, and ``inspect`` of a folder."""

import io
import json

import pytest
import torch

from mnn_torch import cli, llm
from mnn_torch.llm.conversation import _CONTROLS
from tests.llm import folders


@pytest.mark.parametrize("recurrent", [False, True])
def test_each_answer_follows_from_the_whole_conversation(recurrent, tmp_path, monkeypatch, capsys):
    model, tokenizer = llm.load(folders.build(tmp_path, recurrent=recurrent))
    messages, expected = [{"role": "system", "content": "Be brief"}], ""
    for question in ("Hello", "The fox", "ok"):
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        answer = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=5)[0, len(ids) :]
        messages.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})
        expected += _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], messages[-1]["content"]) + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n\nThe fox\r\nok"))
    assert cli.main(["chat", str(tmp_path), "--greedy", "--system", "Be brief", "--max-new-tokens", "5"]) == 0
    assert capsys.readouterr().out == expected


def test_a_seed_repeats_the_answer(tmp_path, capsys):
    answers = []
    for seed in "112":
        assert cli.main(["chat", str(folders.build(tmp_path)), "--prompt", "Hello", "--seed", seed]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != answers[2]


def test_a_broken_template_is_named(tmp_path, capsys):
    assert (
        cli.main(["chat", str(folders.build(tmp_path, jinja={"chat_template": "{% if"})), "--prompt", "a"])
        == 2
    )
    assert "llm_config.json: its chat template failed" in capsys.readouterr().err


def test_inspect_takes_a_folder(tmp_path, capsys):
    assert cli.main(["inspect", str(tmp_path)]) == 2
    assert "config.json: missing" in capsys.readouterr().err
    assert cli.main(["inspect", str(folders.build(tmp_path, model_type="a\x1bb"))]) == 0
    assert "a\\x1bb" in capsys.readouterr().out
    assert cli.main(["inspect", str(tmp_path), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["vocabulary"], facts["embeddings"]) == (folders.VOCABULARY, "tied")
    assert facts["weights"] == {"int4 in blocks of 32": 2 * 64 * (64 + 32 + 32 + 64 + 3 * 96) + 64 * 320}
