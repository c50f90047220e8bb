"""What every kind of tokenizer file comes down to: the parts of a ``tokenizer.json``."""

from dataclasses import dataclass, field
from typing import Any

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

    def description(self, prefix: list[int]) -> Part:
        """The contents of a ``tokenizer.json`` whose encodings start with ``prefix``."""
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        added = [flags | own | {"id": i, "content": self.tokens[i]} for i, own in sorted(self.added.items())]
        # An added token keeps its id only if the model has it too.
        ids = {token: i for i, token in reversed(self.tokens.items())} | {
            x["content"]: x["id"] for x in added
        }
        start = [{"SpecialToken": {"id": "prefix", "type_id": 0}}]
        first, second = ([{"Sequence": {"id": name, "type_id": 0}}] for name in "AB")
        tokens = {"id": "prefix", "ids": prefix, "tokens": [self.tokens[i] for i in prefix]}
        template = {
            "single": start + first,
            "pair": start + first + second,
            "special_tokens": {"prefix": tokens},
        }
        return {
            "added_tokens": added,
            "normalizer": self.normalizer,
            "pre_tokenizer": self.pre_tokenizer,
            "post_processor": {"type": "TemplateProcessing", **template},
            "decoder": self.decoder,
            "model": self.model | {"vocab": self.model.get("vocab", ids)},
        }
