"""Each kind of tokenizer file against its source or, where the file loses the source's rules, MNN."""

import json

import pytest
from jinja2.exceptions import SecurityError
from transformers import AutoTokenizer

from mnn_torch import MNNError, llm
from tests.llm import engine, folders
from tests.llm import tokenizer_files as files

TEXTS = [*files.TEXTS, " leading and trailing  ", "Cafe\u0301 ﬁve ٣", "élan d'été"]
CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "U"},
    {"role": "assistant", "content": "A"},
]


def load_with(folder, data, name="tokenizer.txt"):
    (folder / name).write_bytes(data)
    return llm.load(folders.configure(folder, tokenizer_file=name))[1]


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        *(
            (source, 4)
            for source in (files.byte_pairs, files.sentence_pieces, files.word_pieces, files.unigrams)
        ),
        (files.sentence_pieces, 0),
        (files.word_pieces, 2),
    ],
)
def test_follows_the_source(source, kind, folder):
    source = source()
    data = files.binary(source, prefix=[1]) if kind == 4 else files.text(source, kind, prefix=[1])
    tokenizer = load_with(folder, data)
    for text in TEXTS:
        ids = source.encode(text).ids
        assert tokenizer.encode(text) == [1, *ids]
        assert tokenizer.decode(ids) == source.decode(ids, skip_special_tokens=False)


def test_it_can_be_saved_and_extended(folder, tmp_path):
    tokenizer = llm.load(folder)[1]
    tokenizer.save_pretrained(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")(TEXTS) == tokenizer(TEXTS)
    assert (len(tokenizer), tokenizer.add_tokens("<new>"), tokenizer.encode("<new>")) == (320, 1, [320])


@pytest.mark.parametrize("kind", [1, 3])
def test_follows_the_engine(kind, folder):
    tokenizer = load_with(folder, files.text(files.byte_pairs(), kind))
    found = [tokenizer.encode(text) for text in TEXTS]
    assert found == engine.encode(folder, TEXTS)
    assert tokenizer.batch_decode(found) == TEXTS


@pytest.mark.parametrize("kind", [1, 3])
def test_a_file_saved_on_windows_gives_the_same_ids(kind, folder):
    data = files.text(files.byte_pairs(), kind)
    expected = load_with(folder, data)(TEXTS)
    assert load_with(folder, b"\xef\xbb\xbf" + data.replace(b"\n", b" \r\n"))(TEXTS) == expected


@pytest.mark.parametrize("kind", [0, 1, 2, 3, 4])
def test_a_short_file_is_named(kind, folder):
    data = files.binary(files.byte_pairs()) if kind == 4 else files.text(files.byte_pairs(), kind)
    for size in (0, 5, 30, len(data) // 2, len(data) - 40):
        with pytest.raises(MNNError, match=r"tokenizer\.txt: (not a tokenizer|cut short)"):
            load_with(folder, data[:size])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"prompt_template": "[Q {{ %s]"}, "S\n[Q {{ U]A<|im_end|>"),
        (
            {
                "bos": "^",
                **{f"{role}_prompt_template": f"'{role}:%s\n" for role in ("system", "user", "assistant")},
            },
            "^'system:S\n'user:U\n'assistant:A\n'assistant:",
        ),
    ],
)
def test_older_prompt_patterns(settings, expected, tmp_path):
    tokenizer = llm.load(folders.build(tmp_path, jinja={}, **settings))[1]
    assert tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True) == expected


def test_template_variables_are_defaults(tmp_path):
    folders.build(
        tmp_path, jinja={"chat_template": "{{ a }} {{ b.c[0] }} {{ d }}", "context": {"a": False, "d": 1}}
    )
    (tmp_path / "context.json").write_text(json.dumps({"b": {"c": ["é%}'"]}}))
    assert llm.load(tmp_path)[1].apply_chat_template(CHAT, tokenize=False, d=2) == "False é%}' 2"


def test_templates_run_in_a_sandbox(tmp_path):
    tokenizer = llm.load(
        folders.build(tmp_path, jinja={"chat_template": "{{ messages.__class__.__mro__ }}"})
    )[1]
    with pytest.raises(SecurityError):
        tokenizer.apply_chat_template(CHAT)
