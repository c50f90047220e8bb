"""Opening a folder as a model and a tokenizer."""

import os
import warnings

import torch
from transformers import PreTrainedTokenizerFast

from ..format.errors import printable
from ..support.garbage import without_collection
from .embeddings import per_layer_table, token_table
from .folder import Folder, relative_name
from .importing import import_graph
from .layers import PackedEmbedding
from .model import MNNConfig, MNNForCausalLM, Source
from .sampling import generation_config
from .tokenizing import load_tokenizer


@without_collection()
def load(
    folder: str | os.PathLike[str],
    *,
    graph: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[MNNForCausalLM, PreTrainedTokenizerFast]:
    """Open an MNN-LLM folder as a ``transformers`` model in eval mode, and its tokenizer.

    Args:
        folder: The folder, or a configuration file in it.
        graph: A graph in the folder to run instead of the configured one, such as "lora.mnn".
        device: Where to put the model.
        dtype: The floating-point type to compute in; float32 by default.

    Raises:
        MNNError: A file is missing, short or does not belong with the others. The message names it.
    """
    if dtype is not None and not dtype.is_floating_point:
        raise ValueError(f"dtype must be a floating-point type, got {dtype}")
    if graph is not None and relative_name(graph) is None:
        raise ValueError(f"graph must name a file inside the folder, got {graph!r}")
    files = Folder(folder)
    model = load_model(files, (graph and relative_name(graph)) or files.name("llm_model"))
    tokenizer, stops = load_tokenizer(files, model.embed_tokens.num_embeddings)
    ids = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
    model.generation_config = generation_config(files, stops, **ids)
    model.config.update(ids | {"eos_token_id": stops or None})
    files.open_companions()
    if parts := files.other_parts():
        name = printable(str(files.path), 1000)
        warnings.warn(f"{name}: loaded for text only, without its {' and '.join(parts)} parts", stacklevel=3)
    if device is not None or dtype is not None:
        with torch.inference_mode(False):
            torch.nn.Module.to(model, device=device, dtype=dtype)
    return model, tokenizer


def load_model(folder: Folder, graph: str) -> MNNForCausalLM:
    if not folder.get("is_single", True):
        raise folder.bad_setting("is_single", "is false, but a graph for each block is not supported")
    with torch.inference_mode(False), torch.no_grad():
        program, interface, head = import_graph(folder, graph)
        table = token_table(folder, interface.hidden_size, head)
        if table.rows < interface.vocabulary:
            problem = (
                f"it has {table.rows:,} rows (truncated?), but the model has {interface.vocabulary:,} tokens"
            )
            raise folder.error(folder.name("embedding_file"), problem)
        config = MNNConfig(
            architecture=folder.get("model_type", "llama"),
            vocab_size=interface.vocabulary,
            hidden_size=interface.hidden_size,
            num_hidden_layers=min(max(folder.get("layer_nums", 1), 1), len(program.graph.nodes)),
        )
        model = MNNForCausalLM(config, program, PackedEmbedding(table), Source(folder, graph, interface))
        if "ple_embeddings" in interface.inputs:
            model.embed_tokens_per_layer = PackedEmbedding(per_layer_table(folder))
    return model.eval()
