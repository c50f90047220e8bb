"""A chat whose answers are printed as they come, and whose earlier turns are not computed again."""

import re
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import DynamicCache, TextStreamer

from ..format.errors import printable

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        # An escape sequence in an answer must not drive the terminal.
        super().on_finalized_text(_CONTROLS.sub(lambda match: printable(match[0]), text), stream_end)


class Conversation:
    """``options`` are those of ``generate``."""

    def __init__(self, model: Any, tokenizer: Any, system: str | None, **options: Any) -> None:
        self.model, self.tokenizer, self.options = model, tokenizer, options
        system = model.source.folder.get("system_prompt", "") if system is None else system
        self.messages = [{"role": "system", "content": system}] if system else []
        self.cache, self.cached = DynamicCache(), list[int]()

    def answer(self, question: str) -> None:
        self.messages.append({"role": "user", "content": question})
        try:
            ids = self.tokenizer.apply_chat_template(
                self.messages, add_generation_prompt=True, return_dict=False
            )
        except (TemplateError, TypeError, ArithmeticError) as error:
            folder = self.model.source.folder
            raise folder.error(folder.description_name, f"its chat template failed: {error}") from error
        self._rewind(ids[:-1])
        output = self.model.generate(
            torch.tensor([ids], device=self.model.device),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long, device=self.model.device),
            cache=self.cache,
            streamer=_Printer(self.tokenizer, skip_prompt=True, skip_special_tokens=True),
            **self.options,
        )[0].tolist()
        self.cached = output[: self.cache.get_seq_length()]
        answer = self.tokenizer.decode(output[len(ids) :], skip_special_tokens=True)
        self.messages.append({"role": "assistant", "content": answer})

    def _rewind(self, ids: list[int]) -> None:
        """Keep only what ``ids`` starts with: a template may rewrite earlier turns."""
        same = next(
            (i for i, pair in enumerate(zip(ids, self.cached, strict=False)) if pair[0] != pair[1]), len(ids)
        )
        if same < len(self.cached):
            if self.cache.is_croppable:
                self.cache.crop(same - len(self.cached))
            else:
                self.cache = DynamicCache()
