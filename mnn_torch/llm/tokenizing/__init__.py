"""A folder's tokenizer file as a ``transformers`` tokenizer."""

import struct
from typing import Any

from transformers import PreTrainedTokenizerFast

from ...format.errors import MNNError, printable
from ..folder import Folder
from . import lines
from .pipeline import read_pipeline
from .templates import chat_template
from .vocabulary import Vocabulary

_MAGIC, _PIPELINE = 430, 4
_PADDING = ("<pad>", "[pad]", "<|pad|>", "<|endoftext|>", "pad_id", "<unk>")


def load_tokenizer(folder: Folder, rows: int) -> tuple[PreTrainedTokenizerFast, list[int]]:
    """The tokenizer of a model with ``rows`` embeddings, and the ids that end an answer."""
    name = folder.name("tokenizer_file")
    with folder.blame(name):
        vocabulary, stops, prefix = read_vocabulary(folder.data(name).tobytes(), folder.get("model_type", ""))
        last = max(vocabulary.tokens.keys() - vocabulary.added.keys(), default=0)
        if last >= rows:
            raise MNNError(
                f"it does not belong to this model: it has {last + 1:,} tokens, the model {rows:,}"
            )
        jinja = folder.get("jinja", dict[str, Any]())
        known = set(vocabulary.tokens.values())
        first_stop = next((vocabulary.tokens[i] for i in stops if i in vocabulary.tokens), None)
        bos, eos = (
            next((token for token in tokens if isinstance(token, str) and token in known), None)
            for tokens in ((jinja.get("bos"), vocabulary.bos), (jinja.get("eos"), vocabulary.eos, first_stop))
        )
        start = "".join(vocabulary.tokens[i] for i in prefix)
        template = chat_template(folder, vocabulary.template, start)
        pad = _padding(vocabulary, eos)
        try:
            tokenizer = PreTrainedTokenizerFast(
                tokenizer_object=vocabulary.outline(prefix, {bos, eos, pad}),
                bos_token=bos,
                eos_token=eos,
                pad_token=pad,
                chat_template=template,
                padding_side="left",
                clean_up_tokenization_spaces=vocabulary.tidy_spaces,
                model_input_names=["input_ids", "attention_mask"],
            )
            tokenizer.backend_tokenizer.model = vocabulary.whole_model()
        except Exception as error:  # The tokenizers library raises no narrower type.
            raise MNNError(f"not a valid tokenizer: {printable(str(error), 300)}") from error
    return tokenizer, stops


def _padding(vocabulary: Vocabulary, eos: str | None) -> str:
    """Another token than ``eos`` if there is one, since collators hide every padding token from the loss."""
    added = [vocabulary.tokens[i] for i in sorted(vocabulary.added)]
    found = [token for mark in _PADDING for token in added if mark in token.lower() and token != eos]
    return next(iter(found), eos or vocabulary.tokens[min(vocabulary.tokens)])


def read_vocabulary(data: bytes, model_type: str) -> tuple[Vocabulary, list[int], list[int]]:
    """What a tokenizer file holds, with its stop ids and the ids that every encoding starts with."""
    try:
        *header, body = data.removeprefix(b"\xef\xbb\xbf").split(b"\n", 3)
        (magic, kind), (specials, stops, prefixes), ids = ([int(x) for x in line.split()] for line in header)
        if magic != _MAGIC or len(ids) != specials + stops + prefixes:
            raise ValueError
    except ValueError:
        raise MNNError(f"not a tokenizer in MNN's format, whose UTF-8 text starts with '{_MAGIC}'") from None
    if kind != _PIPELINE and kind not in lines.READERS:
        raise MNNError(f"tokenizers of kind {kind} are not known")
    try:
        if kind == _PIPELINE:
            vocabulary = read_pipeline(body)
        else:
            vocabulary = lines.READERS[kind](body.splitlines(), set(ids[:specials]), model_type)
        if not vocabulary.tokens or not set(ids[specials + stops :]) <= vocabulary.tokens.keys():
            raise ValueError("tokens are missing")
    except (ValueError, LookupError, struct.error, RecursionError) as error:
        raise MNNError(f"cut short or corrupt: {printable(str(error))}") from None
    for special in vocabulary.tokens.keys() & ids[:specials]:
        vocabulary.added.setdefault(special, {"special": True})
    return vocabulary, ids[specials : specials + stops], ids[specials + stops :]
