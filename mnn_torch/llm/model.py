"""The ``transformers`` model around an imported graph."""

import os
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Cache,
    DynamicCache,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..format.errors import MNNError
from ..graph.program import Program
from . import native
from .batches import Layout, lay_out
from .cache import History, Memory, Step
from .folder import Folder
from .importing import Interface
from .layers import Packed, PackedEmbedding
from .mixing import kept_tokens, visible
from .walking import checkpointed

_PAST = -1
"""The slot of a graph that keeps its own cache."""


class Source(NamedTuple):
    folder: Folder
    graph: str
    interface: Interface


class MNNConfig(PreTrainedConfig):
    model_type = "mnn"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012

    architecture: str = "llama"
    """The source's ``model_type``."""
    vocab_size: int = 0
    hidden_size: int = 0
    num_hidden_layers: int = 1
    use_cache: bool = True

    def to_dict(self) -> dict[str, Any]:
        # peft reads this to choose the layers to adapt when it is not told.
        return super().to_dict() | {"model_type": self.architecture}


class MNNForCausalLM(PreTrainedModel, GenerationMixin):
    """A language model from :func:`mnn_torch.llm.load`. ``model`` is its graph, from embeddings to logits."""

    config: MNNConfig
    config_class = MNNConfig
    base_model_prefix = "model"
    accepts_loss_kwargs = True
    supports_gradient_checkpointing = True
    gradient_checkpointing = False
    _supports_sdpa = True

    def __init__(
        self, config: MNNConfig, graph: Program, embeddings: PackedEmbedding, source: Source
    ) -> None:
        super().__init__(config)
        self.embed_tokens, self.model, self.source = embeddings, graph, source
        self.embed_tokens_per_layer: PackedEmbedding | None = None
        self.post_init()

    def init_weights(self) -> None:
        """They all come from the folder."""

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def set_input_embeddings(self, value: Any) -> None:
        self.embed_tokens = value

    def get_output_embeddings(self) -> nn.Module | None:
        return getattr(self.model, "lm_head", None)

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """Refuse to grow. A table that is larger than the tokenizer, as many are, stays as it is."""
        if new_num_tokens is not None and new_num_tokens > self.config.vocab_size:
            raise ValueError(
                f"the graph has {self.config.vocab_size} tokens, and cannot take {new_num_tokens}"
            )
        return self.embed_tokens

    def unpack(self) -> Self:
        """Decode every packed weight into a trainable parameter. Tied embeddings stay tied."""
        tokens, head = self.embed_tokens, self.get_output_embeddings()
        if (
            isinstance(tokens, Packed)
            and isinstance(head, Packed)
            and tokens.matrix is head.matrix is not None
        ):
            tokens.weight = head.unpack()
            self._tied_weights_keys = {"model.lm_head.weight": "embed_tokens.weight"}
        for layer in [layer for layer in self.modules() if isinstance(layer, Packed)]:
            layer.requires_grad_()
        return self

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Write the parameters, as ``Trainer`` does for a checkpoint. Packed weights are not among them."""
        if Path(save_directory, self.source.folder.description_name).exists():
            raise MNNError("this would overwrite the config.json of an MNN folder; use mnn_torch.llm.save")
        super().save_pretrained(save_directory, *args, **kwargs)

    def _prepare_position_ids_for_generation(self, *args: Any) -> None:
        """The cache counts each row's tokens, wherever its padding is."""

    def _prepare_attention_mask_for_generation(self, inputs_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The folder names no padding token, so the one that we chose may be meant as text."""
        return inputs_tensor.new_ones(inputs_tensor.shape[:2], dtype=torch.long)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """The arguments of any causal language model. ``cache`` is the newer name of ``past_key_values``.

        A padded position repeats the logits of the token before it, and adds nothing to the loss.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("expected either input_ids or inputs_embeds")
        if kwargs.get("output_attentions") or kwargs.get("output_hidden_states"):
            raise ValueError("the graph returns neither attentions nor hidden states; put a hook on a layer")
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if x.ndim != 3 or x.shape[2] != self.source.interface.hidden_size or not x.numel():
            raise ValueError(f"expected tokens as (batch, length), got embeddings of {list(x.shape)}")
        cache = past_key_values if cache is None else cache
        if cache is None and (
            self.config.use_cache and not self.training if use_cache is None else use_cache
        ):
            cache = DynamicCache()
        history = None if cache is None else History.of(cache, len(x))
        layout = lay_out(x.shape[:2], attention_mask, position_ids, logits_to_keep, history)
        logits = self._logits(x, input_ids, layout, history is not None)
        if history is not None:
            for memory, columns in zip(layout.memories, layout.columns, strict=True):
                memory.columns += columns
            history.width += x.shape[1]
        loss = None if labels is None else _loss(logits, labels, attention_mask, kwargs)
        output = CausalLMOutputWithPast(loss, logits, cache)
        return output.to_tuple() if kwargs.get("return_dict") is False else output

    def _logits(self, x: Tensor, ids: Tensor | None, layout: Layout, caching: bool) -> Tensor:
        interface = self.source.interface
        tokens = {"input_ids": x}
        if self.embed_tokens_per_layer is not None:
            if ids is None:
                raise ValueError("this model embeds the tokens in every layer, so it needs input_ids")
            scale = self.source.folder.get("ple_embed_scale", 1.0)
            tokens["ple_embeddings"] = self.embed_tokens_per_layer(ids) * scale
        real = None if layout.real is None else torch.from_numpy(layout.real).to(x.device)
        rows = {key: y.flatten(0, 1) for key, y in tokens.items()}
        rows = rows if real is None else {key: y[real] for key, y in rows.items()}
        rows["position_ids"] = torch.from_numpy(layout.positions).to(x.device)
        keep = None if layout.keep is None else torch.from_numpy(layout.keep).to(x.device)
        sequences = [pair for pair in zip(layout.lengths, layout.memories, strict=True) if pair[0]]
        if not sequences:
            return x.new_zeros(len(x), layout.kept, interface.vocabulary)
        lengths, memories = map(list, zip(*sequences, strict=True))
        if len(sequences) == 1 or not interface.one_at_a_time:
            logits = self._run(rows, lengths, memories, keep, caching)
        else:
            logits = self._run_apart(rows, lengths, memories, layout.keep, caching)
        return logits.unflatten(0, (len(x), layout.kept))

    def _run_apart(
        self, rows: dict[str, Tensor], lengths: list[int], memories: list[Memory], keep: Any, caching: bool
    ) -> Tensor:
        keep = np.arange(sum(lengths)) if keep is None else keep
        wanted, order = np.unique(keep, return_inverse=True)
        device, start, parts = rows["input_ids"].device, 0, []
        for length, memory in zip(lengths, memories, strict=True):
            own = wanted[(start <= wanted) & (wanted < start + length)] - start
            part = {key: y[start : start + length] for key, y in rows.items()}
            logits = self._run(part, [length], [memory], torch.tensor([*own, 0], device=device), caching)
            parts.append(logits[:-1])
            start += length
        return torch.cat(parts)[torch.from_numpy(order).to(device)]

    def _run(
        self, rows: dict[str, Tensor], lengths: list[int], memories: list[Memory], keep: Any, caching: bool
    ) -> Tensor:
        """One run of the graph over sequences that lie end to end."""
        interface, x = self.source.interface, rows["input_ids"]
        step = Step(lengths, memories, keep, caching, [dict(memory.states) for memory in memories])
        inputs = {key: y[None] for key, y in rows.items()} | {"input_ids": x[:, None]}
        inputs["position_ids"] = inputs["position_ids"].expand(interface.position_rows, -1)
        if "attention_mask" in interface.inputs:
            inputs["attention_mask"] = _mask(interface, x, len(memories[0].columns) + len(x))
        if "past_key_values" in interface.inputs:
            inputs["past_key_values"] = step.states[0].get(_PAST, x.new_zeros(interface.empty_past))
        given = [inputs[key] for key in interface.inputs]
        if self.gradient_checkpointing and self.training and torch.is_grad_enabled() and not caching:
            logits, *past = checkpointed(self.model, [step, *given])
        elif interface.one_at_a_time:
            logits, *past = self.model(step, *given)
        else:
            logits, *past = native.run(self.model, step, given, x)
        if past:
            step.states[0][_PAST] = past[0]
        for memory, states in zip(memories, step.states, strict=True) if caching else ():
            memory.states = states
        logits = logits.reshape(-1, interface.vocabulary)
        return logits if interface.chooses_tokens else kept_tokens(step, logits)


def _mask(interface: Interface, x: Tensor, keys: int) -> Tensor:
    masks = [visible(len(x), keys, window, x.device)[None, None] for window in interface.windows or [0]]
    mask = torch.stack(masks) if interface.windows else masks[0]
    if interface.mask == "float":
        return x.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(x.dtype).min)
    return (mask if interface.mask == "int" else ~mask).int()


def _loss(logits: Tensor, labels: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    targets = options.get("shift_labels")
    if targets is None:
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)
    if mask is not None:
        real = mask[:, -targets.shape[1] :].to(targets.device) != 0
        targets = targets.masked_fill(~(real & F.pad(real[:, 1:], (0, 1), value=True)), -100)
    count = options.get("num_items_in_batch")
    return ForCausalLMLoss(logits, labels, logits.shape[-1], count, shift_labels=targets.contiguous())


# Pipelines look a model's class up here.
AutoConfig.register(MNNConfig.model_type, MNNConfig, exist_ok=True)
AutoModelForCausalLM.register(MNNConfig, MNNForCausalLM, exist_ok=True)
