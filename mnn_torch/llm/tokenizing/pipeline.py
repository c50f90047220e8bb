"""``tokenizer.mtok``: the source's ``tokenizer.json`` in binary, less a few settings."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from . import vocabulary as parts
from .vocabulary import Part, Vocabulary

_NO_BREAK_SPACE = 0xA0
_BEHAVIOURS = ("Isolated", "Removed", "MergedWithPrevious")


def read_pipeline(data: bytes) -> Vocabulary:
    r = _Reader(data)
    normalizer, pre_tokenizer = r.normalizer(), r.pre_tokenizer()
    result = r.model()
    result.normalizer, result.pre_tokenizer, result.decoder = normalizer, pre_tokenizer, r.decoder()
    for _ in range(r.count()):
        number, *flags = r.take("I???")
        result.tokens[number] = r.text()
        result.added[number] = dict(zip(("special", "lstrip", "rstrip"), flags, strict=True))
    # Each of the rest came with a later exporter.
    if r.more():
        result.template, result.eos = r.text("I"), r.text()
    result.tidy_spaces = r.more() and bool(r.take("B")[0] & 1)
    result.bos = r.text() if r.more() else ""
    _restore_settings(result, r.metaspaces, r.bytes_are_split)
    return result


def _restore_settings(result: Vocabulary, metaspaces: list[Part], bytes_are_split: bool) -> None:
    """What the file leaves out, as the tokenizers with such a model have it."""
    model = result.model
    for part in metaspaces if model["type"] == "BPE" else ():
        part |= {"split": False, "prepend_scheme": part["prepend_scheme"].replace("always", "first")}
    if model.pop("byte_level", False) and not bytes_are_split:
        result.pre_tokenizer = parts.sequence("pretokenizers", result.pre_tokenizer, parts.byte_level())
    if model["type"] == "BPE" and bytes_are_split:
        # Only a vocabulary from tiktoken has several merges for a token, and there a whole token wins.
        model["ignore_merges"] = len(model["merges"]) > len(result.tokens)
    elif model["type"] == "BPE":
        unknown = {"<unk>", "[UNK]"}.intersection(result.tokens.values())
        model |= {"unk_token": min(unknown, default=None), "fuse_unk": model["byte_fallback"]}
    if model["type"] == "Unigram":
        count = len(model["vocab"])
        model["vocab"] += [(result.tokens[i], 0.0) for i in range(count, len(result.tokens))]


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0
        self.metaspaces: list[Part] = []
        self.bytes_are_split = False

    def more(self) -> bool:
        return self.at < len(self.data)

    def take(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + codes, self.data, self.at)
        self.at += struct.calcsize("<" + codes)
        return values

    def count(self) -> int:
        return self.take("I")[0]

    def flag(self) -> bool:
        return self.take("?")[0]

    def text(self, length: str = "H") -> str:
        return self.take(f"{self.take(length)[0]}s")[0].decode()

    def entries(self, count: int, codes: str) -> tuple[list[str], list[tuple[Any, ...]]]:
        """``count`` strings, and the numbers after each. This loop takes most of the time."""
        data, at, numbers = self.data, self.at, struct.Struct("<" + codes)
        texts, values, unpack, size = [], [], numbers.unpack_from, numbers.size
        for _ in range(count):
            end = at + 2 + data[at] + 256 * data[at + 1]
            texts.append(data[at + 2 : end].decode())
            values.append(unpack(data, end))
            at = end + size
        self.at = at
        return texts, values

    def choose(self, what: str, *readers: Callable[[], Any] | None) -> Any:
        (tag,) = self.take("B")
        if tag >= len(readers) or (reader := readers[tag]) is None:
            raise ValueError(f"no {what} has the tag {tag}")
        return reader()

    def sequence(self, key: str, item: Callable[[], Part | None]) -> Part:
        return parts.sequence(key, *(item() for _ in range(self.count())))

    def replacement(self) -> Part | None:
        old, new = self.text(), self.text()
        return parts.replace(old, new) if old else None  # The exporter drops a regular expression.

    def metaspace(self) -> Part:
        mark, scheme = self.text(), "always" if self.flag() else "never"
        self.metaspaces.append({"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme})
        return self.metaspaces[-1]

    def table(self) -> set[int]:
        """The characters that a Unicode normal form changes. The form itself does that and more."""
        return {(self.count(), self.text())[0] for _ in range(self.count())}

    def normalizer(self) -> Part | None:
        return self.choose(
            "normaliser",
            lambda: None,
            None,
            lambda: {"type": "Prepend", "prepend": self.text()},
            self.replacement,
            lambda: self.sequence("normalizers", self.normalizer),
            lambda: parts.bert_normalizer(*self.take("????")),
            lambda: {"type": "NFKC" if _NO_BREAK_SPACE in self.table() else "NFC"},
            lambda: (parts.bert_normalizer(*self.take("????")), self.table())[0],
            lambda: {"type": "Strip", "strip_left": self.flag(), "strip_right": self.flag()},
        )

    def pre_tokenizer(self) -> Part | None:
        def byte_level() -> Part:
            self.bytes_are_split = True
            return parts.byte_level(self.flag())

        def split() -> Part:
            pattern, (invert, behaviour) = self.text(), self.take("?B")
            return parts.split(pattern, _BEHAVIOURS[behaviour], invert)

        return self.choose(
            "pre-tokenizer",
            lambda: None,
            byte_level,
            lambda: {"type": "Digits", "individual_digits": self.flag()},
            self.metaspace,
            split,
            lambda: {"type": "BertPreTokenizer"},
            lambda: self.sequence("pretokenizers", self.pre_tokenizer),
        )

    def decoder(self) -> Part | None:
        return self.choose(
            "decoder",
            parts.byte_level,
            lambda: {"type": "ByteFallback"},
            self.metaspace,
            lambda: {"type": "WordPiece", "prefix": self.text(), "cleanup": self.flag()},
            lambda: {"type": "Fuse"},
            self.replacement,
            lambda: {"type": "Strip", "content": self.text(), "start": self.count(), "stop": self.count()},
            lambda: self.sequence("decoders", self.decoder),
        )

    def model(self) -> Vocabulary:
        return self.choose("model", self.bpe, self.word_piece, self.unigram)

    def tokens(self, count: int) -> dict[int, str]:
        return {i: token for token, (i,) in zip(*self.entries(count, "I"), strict=True)}

    def bpe(self) -> Vocabulary:
        count, fallback, byte_level, merge_count = self.take("I??I")
        tokens = self.tokens(count)
        table = np.frombuffer(self.take(f"{12 * merge_count}s")[0], "<u4").reshape(-1, 3)
        left, right, _ = table[table[:, 2].argsort()].T.tolist()
        merges = [(tokens[a], tokens[b]) for a, b in zip(left, right, strict=True)]
        model = {"type": "BPE", "merges": merges, "byte_fallback": fallback, "byte_level": byte_level}
        return Vocabulary(tokens, model)

    def word_piece(self) -> Vocabulary:
        count, model = self.count(), parts.word_piece(self.text(), self.text(), self.count())
        return Vocabulary(self.tokens(count), model)

    def unigram(self) -> Vocabulary:
        count, unknown, fallback = self.take("II?")
        scored = {i: (token, score) for token, (i, score) in zip(*self.entries(count, "Id"), strict=True)}
        vocab = [scored[i] for i in range(count)]
        model = {"type": "Unigram", "unk_id": unknown, "byte_fallback": fallback, "vocab": vocab}
        return Vocabulary({i: token for i, (token, _) in enumerate(vocab)}, model)
