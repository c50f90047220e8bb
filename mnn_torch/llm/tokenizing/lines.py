"""``tokenizer.txt``: a token on each line, in one of four kinds. Each reader also gets the special ids."""

from base64 import b64decode
from collections.abc import Callable
from itertools import count

from . import vocabulary as parts
from .vocabulary import Vocabulary

_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
_NORMAL, _UNKNOWN, _BYTE = 1, 2, 6
_WORDS = (
    r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])|[\x00-\x7f&&[^\r\nA-Za-z0-9]]?[A-Za-z]+|[0-9]"
    r"| ?[^\t-\r A-Za-z0-9]+[\r\n]*|[\t-\r ]*[\r\n]+|[\t-\r ]+(?![^\t-\r ])|[\t-\r ]+"
)
"""The file loses the source's rule. MNN applies Qwen's to bytes, so only ASCII has letters and spaces."""

_SPARE = count(256)
_ALPHABET = [b if chr(b).isprintable() and b != 32 else next(_SPARE) for b in range(256)]
"""The character that stands for each byte in a byte-level vocabulary."""


def _rows(lines: list[bytes], start: int, number: int) -> list[bytes]:
    if not 0 <= number <= len(lines) - start:
        raise ValueError(f"expected {start + number:,} lines, got {len(lines):,}")
    return [line.strip() for line in lines[start : start + number]]


def _sentence_piece(lines: list[bytes], specials: set[int], model_type: str) -> Vocabulary:
    # Gemma 3's count includes a token that is not listed.
    number = int(lines[0]) - (model_type.startswith("gemma3") and int(lines[0]) == len(lines))
    tokens, scores, kinds = dict[int, str](), dict[str, float](), dict[int, str]()
    for i, row in enumerate(_rows(lines, 1, number)):
        piece, score, kind = row.split()
        token = b64decode(piece, validate=True).decode()
        tokens[i] = token if i in specials else token.replace(" ", _MARK)
        kinds[int(kind)] = tokens[i]
        if int(kind) == _NORMAL:
            scores.setdefault(tokens[i], float(score))
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(token))
        if token[:cut] in scores and token[cut:] in scores
    ]
    model = {"type": "BPE", "merges": merges, "byte_fallback": _BYTE in kinds, "fuse_unk": True}
    leads = not model_type.startswith("gemma")  # Whether the text gets a space before its first word.
    normalizer = [{"type": "Prepend", "prepend": _MARK} if leads else None, parts.replace(" ", _MARK)]
    decoder = [parts.replace(_MARK, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoder += [{"type": "Strip", "content": " ", "start": int(leads), "stop": 0}]
    return Vocabulary(
        tokens,
        model | {"unk_token": kinds.get(_UNKNOWN)},
        normalizer=parts.sequence("normalizers", *normalizer),
        decoder=parts.sequence("decoders", *decoder),
    )


def _longest_match(lines: list[bytes], specials: set[int], model_type: str) -> Vocabulary:
    pieces = [b64decode(row, validate=True) for row in _rows(lines, 1, int(lines[0]))]
    tokens = {
        i: piece.decode() if i in specials else piece.decode("latin-1").translate(_ALPHABET)
        for i, piece in enumerate(pieces)
    }
    # WordPiece with no prefix takes the longest match, at a cost that grows steeply with a word's length.
    # So the text is cut before a space wherever no token spans that place.
    spanned = {
        piece[i - 1] for piece in pieces if b" " in piece[1:] for i in range(1, len(piece)) if piece[i] == 32
    }
    before = "".join(rf"\x{{{_ALPHABET[b]:x}}}" for b in range(256) if b not in spanned)
    cut = parts.split(f"(?<=[{before}]){chr(_ALPHABET[32])}", "MergedWithNext") if before else None
    return Vocabulary(
        tokens,
        parts.word_piece(tokens[0], "", 2**31),
        pre_tokenizer=parts.sequence("pretokenizers", parts.byte_level(), cut),
        decoder=parts.byte_level(),
    )


def _word_piece(lines: list[bytes], specials: set[int], model_type: str) -> Vocabulary:
    rows = _rows(lines, 1, int(lines[0]))
    tokens = {i: b64decode(row, validate=True).decode() for i, row in enumerate(rows)}
    lower = not any(token.isascii() and token.isalpha() and token.istitle() for token in tokens.values())
    return Vocabulary(
        tokens,
        parts.word_piece("[UNK]" if "[UNK]" in tokens.values() else tokens[0], "##", 100),
        normalizer=parts.bert_normalizer(True, True, lower, lower),
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )


def _byte_pairs(lines: list[bytes], specials: set[int], model_type: str) -> Vocabulary:
    token_count, merge_count = map(int, lines[0].split())
    # Only an added token can hold a space.
    tokens = {i: (row or lines[1 + i]).decode() for i, row in enumerate(_rows(lines, 1, token_count))}
    rows = _rows(lines, 1 + token_count, merge_count)
    merges = [tuple(row.decode().split(" ")) for row in rows if row and not row.startswith(b"#version")]
    return Vocabulary(
        tokens,
        {"type": "BPE", "merges": merges},
        pre_tokenizer=parts.sequence("pretokenizers", parts.split(_WORDS), parts.byte_level()),
        decoder=parts.byte_level(),
    )


READERS: dict[int, Callable[[list[bytes], set[int], str], Vocabulary]] = dict(
    enumerate((_sentence_piece, _longest_match, _word_piece, _byte_pairs))
)
