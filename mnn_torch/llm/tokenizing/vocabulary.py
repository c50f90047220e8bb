"""What every kind of tokenizer file comes down to: the parts of a ``tokenizer.json``."""

import json
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer, models

Part = dict[str, Any]


def byte_level(regex: bool = False) -> Part:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": regex}


def split(pattern: str, behaviour: str = "Isolated", invert: bool = False) -> Part:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behaviour, "invert": invert}


def replace(old: str, new: str) -> Part:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def bert_normalizer(*flags: bool) -> Part:
    names = ("clean_text", "handle_chinese_chars", "strip_accents", "lowercase")
    return {"type": "BertNormalizer", **dict(zip(names, flags, strict=True))}


def word_piece(unknown: str, prefix: str, longest: int) -> Part:
    settings = {
        "unk_token": unknown,
        "continuing_subword_prefix": prefix,
        "max_input_chars_per_word": longest,
    }
    return {"type": "WordPiece", **settings}


def sequence(key: str, *parts: Part | None) -> Part:
    return {"type": "Sequence", key: [part for part in parts if part]}


@dataclass
class Vocabulary:
    tokens: dict[int, str]
    model: Part
    """Without its vocabulary, except for Unigram, which has scores in it."""
    normalizer: Part | None = None
    pre_tokenizer: Part | None = None
    decoder: Part | None = None
    added: dict[int, Part] = field(default_factory=dict)
    """The flags of the tokens that are split out of the text first."""
    template: str = ""
    bos: str = ""
    eos: str = ""
    tidy_spaces: bool = False

    def outline(self, prefix: list[int], named: set[str | None]) -> Tokenizer:
        """The tokenizer, whose encodings start with ``prefix``, with only its added and ``named`` tokens.

        ``transformers`` copies a tokenizer through JSON. The whole vocabulary would make that the largest
        part of a load, in time and in memory, so :meth:`whole_model` goes in afterwards.
        """
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        added = [flags | own | {"id": i, "content": self.tokens[i]} for i, own in sorted(self.added.items())]
        ids = {token: i for i, token in self.tokens.items() if token in named} | self._added_ids()
        start = [{"SpecialToken": {"id": "prefix", "type_id": 0}}]
        first, second = ([{"Sequence": {"id": name, "type_id": 0}}] for name in "AB")
        tokens = {"id": "prefix", "ids": prefix, "tokens": [self.tokens[i] for i in prefix]}
        template = {
            "single": start + first,
            "pair": start + first + second,
            "special_tokens": {"prefix": tokens},
        }
        description = {
            "added_tokens": added,
            "normalizer": self.normalizer,
            "pre_tokenizer": self.pre_tokenizer,
            "post_processor": {"type": "TemplateProcessing", **template},
            "decoder": self.decoder,
            "model": {"type": "WordLevel", "vocab": ids, "unk_token": ""},
        }
        return Tokenizer.from_str(json.dumps(description))

    def whole_model(self) -> models.Model:
        settings = {key: value for key, value in self.model.items() if value is not None}
        if "vocab" not in settings:
            # An added token keeps its id in a saved tokenizer only if the model has it too.
            settings["vocab"] = {token: i for i, token in reversed(self.tokens.items())} | self._added_ids()
        return getattr(models, settings.pop("type"))(**settings)

    def _added_ids(self) -> dict[str, int]:
        return {self.tokens[i]: i for i in self.added}
