"""Small tokenizers, and the files that MNN's exporter makes of them."""

import json
import struct
from base64 import b64encode
from functools import cache

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEXTS = [
    "Hello, world! It's 2024.",
    "The quick brown fox  jumps\n\n  over 12345 lazy dogs.",
    "你好 世界",
    "Café 😀 ok",
    "<|im_start|>user\nHello there<|im_end|>",
    "def f(x):\n\treturn x+1\r\n",
]


def _trained(model, trainer, **parts):
    tokenizer = Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.train_from_iterator([text for text in TEXTS if "<" not in text] * 3, trainer)
    return tokenizer


@cache
def byte_pairs():
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    splits = [
        pre_tokenizers.Split(Regex(r"\p{N}"), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False),
    ]
    return _trained(
        models.BPE(), trainer, pre_tokenizer=pre_tokenizers.Sequence(splits), decoder=decoders.ByteLevel()
    )


@cache
def sentence_pieces():
    """As Llama 2's: spaces become a mark, and unknown characters their bytes."""
    trainer = trainers.BpeTrainer(
        vocab_size=61, limit_alphabet=30, special_tokens=[*SPECIALS, "<unk>"], show_progress=False
    )
    marks = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    model = models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    source = json.loads(_trained(model, trainer, normalizer=marks, decoder=decoders.Sequence(steps)).to_str())
    vocabulary = source["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    return Tokenizer.from_str(json.dumps(source))


@cache
def word_pieces():
    trainer = trainers.WordPieceTrainer(
        vocab_size=120, special_tokens=[*SPECIALS, "[UNK]"], show_progress=False
    )
    parts = {"normalizer": normalizers.BertNormalizer(), "pre_tokenizer": pre_tokenizers.BertPreTokenizer()}
    return _trained(models.WordPiece(unk_token="[UNK]"), trainer, decoder=decoders.WordPiece(), **parts)


@cache
def unigrams():
    trainer = trainers.UnigramTrainer(
        vocab_size=90, special_tokens=[*SPECIALS, "<unk>"], unk_token="<unk>", show_progress=False
    )
    parts = {"pre_tokenizer": pre_tokenizers.Metaspace(), "decoder": decoders.Metaspace()}
    return _trained(models.Unigram(), trainer, normalizer=normalizers.NFKC(), **parts)


def _header(kind, stops, prefix):
    ids = " ".join(map(str, [*range(len(SPECIALS)), *stops, *prefix]))
    return f"430 {kind}\n{len(SPECIALS)} {len(stops)} {len(prefix)}\n{ids}\n".encode()


def _pack(codes, *values):
    """``s`` is a string with its length."""
    pairs = zip(codes, values, strict=True)
    return b"".join(
        struct.pack("<H", len(x.encode())) + x.encode() if code == "s" else struct.pack("<" + code, x)
        for code, x in pairs
    )


def _part(part, role):
    kind = part and part["type"]
    if kind == "Sequence":
        tag, items = {"normalizers": 4, "pretokenizers": 6, "decoders": 7}[role], part[role]
        return _pack("BI", tag, len(items)) + b"".join(_part(item, role) for item in items)
    decodes = role == "decoders"
    return {
        None: lambda: b"\0",
        "Prepend": lambda: _pack("Bs", 2, part["prepend"]),
        "Replace": lambda: _pack("Bss", 5 if decodes else 3, part["pattern"]["String"], part["content"]),
        "NFKC": lambda: _pack("BIIs", 6, 1, 0xA0, " "),
        "BertNormalizer": lambda: _pack("B????IIs", 7, 1, 1, 1, 1, 1, 0xE9, "e\u0301"),
        "ByteLevel": lambda: b"\0" if decodes else _pack("B?", 1, part["use_regex"]),
        "Metaspace": lambda: _pack("Bs?", 2 if decodes else 3, part["replacement"], True),
        "Split": lambda: _pack("Bs?B", 4, part["pattern"]["Regex"], False, 0),
        "BertPreTokenizer": lambda: b"\5",
        "ByteFallback": lambda: b"\1",
        "WordPiece": lambda: _pack("Bs?", 3, part["prefix"], part["cleanup"]),
        "Fuse": lambda: b"\4",
        "Strip": lambda: _pack("BsII", 6, part["content"], part["start"], part["stop"]),
    }[kind]()


def _model(model):
    vocabulary = model["vocab"]
    if model["type"] == "Unigram":
        rows = sorted((token, i, score) for i, (token, score) in enumerate(vocabulary))
        return _pack("BII?", 2, len(rows), model["unk_id"], False) + b"".join(
            _pack("sId", *row) for row in rows
        )
    tokens = b"".join(_pack("sI", *row) for row in sorted(vocabulary.items()))
    if model["type"] == "WordPiece":
        return _pack("BIssI", 1, len(vocabulary), model["unk_token"], "##", 100) + tokens
    merges = sorted((vocabulary[a], vocabulary[b], rank) for rank, (a, b) in enumerate(model["merges"]))
    head = _pack("BI??I", 0, len(vocabulary), model["byte_fallback"], False, len(merges))
    return head + tokens + b"".join(_pack("III", *row) for row in merges)


def binary(tokenizer, stops=(2,), prefix=()):
    """A ``tokenizer.mtok``."""
    source = json.loads(tokenizer.to_str())
    body = _part(source["normalizer"], "normalizers") + _part(source["pre_tokenizer"], "pretokenizers")
    body += (
        _model(source["model"])
        + _part(source["decoder"], "decoders")
        + _pack("I", len(source["added_tokens"]))
    )
    body += b"".join(
        _pack("I???s", x["id"], True, False, False, x["content"]) for x in source["added_tokens"]
    )
    return _header(4, stops, prefix) + body + _pack("IsBs", 0, "", 0, "")


def text(tokenizer, kind, prefix=()):
    """A ``tokenizer.txt``."""
    tokens = [token for token, _ in sorted(tokenizer.get_vocab().items(), key=lambda row: row[1])]
    count = str(len(tokens))
    if kind == 0:
        kinds = [
            2 if x == "<unk>" else 3 if x in SPECIALS else 6 if x.startswith("<0x") else 1 for x in tokens
        ]
        pieces = [b64encode(token.replace("▁", " ").encode()).decode() for token in tokens]
        lines = [f"{piece} {-i} {kinds[i]}" for i, piece in enumerate(pieces)]
    elif kind == 3:
        merges = [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
        count, lines = f"{count} {len(merges) + 1}", [*tokens, "#version: 0.2", *merges]
    else:
        lines = [b64encode(_bytes(token) if kind == 1 else token.encode()).decode() for token in tokens]
    return _header(kind, [2], prefix) + "".join(f"{line}\n" for line in (count, *lines)).encode()


def _bytes(token):
    hidden = [*range(33), *range(127, 161), 173]
    return bytes(hidden[ord(c) - 256] if ord(c) > 255 else ord(c) for c in token)
