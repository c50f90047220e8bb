"""Writing a model back as a whole folder."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..checking.precision import full_precision
from ..format import MNNError, write
from ..format.errors import printable
from ..saving.storage import Storage, check_storages
from .adapters import unwrap, with_adapters
from .atomic import replacing_folder
from .changes import changed_weights, find_changes
from .embeddings import per_layer_table, table_file, token_table
from .folder import CONFIG, Folder
from .loading import load_model
from .matrices import PackedMatrix, layer_matrix
from .model import MNNForCausalLM
from .records import head_of

_ADAPTER = "lora.mnn"
_CHECK_TOKENS = 8

Files = dict[str, list[tuple[int, list[Any]]]]
"""For each file, what to write at which offsets, in order."""


def save(
    model: nn.Module, folder: str | os.PathLike[str], *, merge: bool = False, weights: Storage = None
) -> float:
    """Write a folder that MNN's engine opens by its ``config.json``. A failure leaves any old one whole.

    Args:
        model: What :func:`load` returned, on any device, also inside peft, DDP or ``torch.compile``.
        folder: Where to write. It may be the folder that the model came from.
        merge: Fold peft's adapters into the weights. By default they go beside them, in ``lora.mnn``.
        weights: How to store the layers that changed: "float32", "fp16", 2 to 8 bits, or "original" for
            each layer's own encoding. By default float32, which is exact, or with ``merge`` "original".

    Returns:
        How far the folder's logits are from the model's on a few tokens, as a share of the largest.

    Raises:
        MNNError: The folder cannot express an edit, or cannot be written.
    """
    inner = next((module for module in model.modules() if isinstance(module, MNNForCausalLM)), None)
    if inner is None:
        raise TypeError(f"expected a model from mnn_torch.llm.load, got {type(model).__name__}")
    check_storages({"": weights}, inner)
    path = Path(folder)
    try:
        _check_target(path, inner.source.folder)
        if any(hasattr(module, "prompt_encoder") for module in model.modules()):
            raise MNNError("learned prompts have no place in an MNN folder")
        with torch.no_grad(), full_precision():
            files, rounded = _contents(inner, merge, weights or ("original" if merge else None))
            with replacing_folder(path) as staged:
                _write(staged, files)
                return _verify(inner, staged, files, rounded)
    except (MNNError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MNNError(f"{printable(str(path), 1000)}: not saved: {cause}") from error


def _check_target(path: Path, source: Folder) -> None:
    if os.path.lexists(path) and not path.is_dir():
        raise MNNError("it is not a folder")
    is_model = any((path / name).exists() for name in (source.description_name, "llm_config.json"))
    if (path / CONFIG).exists() and not is_model:
        raise MNNError(f"it holds a {CONFIG} that is not an MNN model's")


def _contents(model: MNNForCausalLM, merge: bool, storage: Storage) -> tuple[Files, bool]:
    """The files, and whether writing them rounds any weight."""
    folder, graph, _ = model.source
    files: Files = {name: [(0, [data])] for name, data in folder.files.items()}
    side, full = folder.name("llm_weight"), folder.graph_with_weights(graph)
    bare = folder.graph(graph)
    head, bare_head = head_of(full.oplists), head_of(bare.oplists)
    assert head
    changes = find_changes(model.model, bare, full, len(folder.files.get(side, ())), merge, storage)
    if changes.patches:
        files[side] += changes.patches
    if changes.changed:
        files[graph] = [(0, [write(changes.net)])]
    if changes.adapters:
        graph = _ADAPTER
        files[graph] = [(0, [write(with_adapters(changes.net, changes.adapters))])]

    config, description = dict(folder.config), dict(folder.description)
    settings: dict[str, Any] = {"llm_model": graph}
    matrix = layer_matrix(head.main, head.main.common.output_count, head.main.common.input_count)
    stored = token_table(folder, model.source.interface.hidden_size, matrix)
    table = _new_table(model.embed_tokens, stored, merge)
    if table is not None or (stored is matrix and any(op is bare_head for op in changes.changed)):
        name, parts, description["tie_embeddings"] = table_file(stored if table is None else table)
        files.pop(folder.name("embedding_file"), None)
        files[name], settings["embedding_file"] = [(0, parts)], name
    layers = model.embed_tokens_per_layer
    if layers and (per_layer := _new_table(layers, per_layer_table(folder), merge)) is not None:
        _, parts, _ = table_file(per_layer)
        files[folder.name("ple_embed_file")], description["ple_quant"] = [(0, parts)], [0, 0, 0, 16, 0]
        changes.rounded = True
    _update(files, folder, config, description, settings)
    return files, changes.rounded or table is not None


def _new_table(layer: nn.Module, stored: PackedMatrix, merge: bool) -> Tensor | None:
    try:
        return changed_weights(unwrap(layer, merge)[0], stored)
    except MNNError as error:
        raise MNNError(f"the embeddings: {error}") from error


def _update(files: Files, folder: Folder, config: Any, description: Any, settings: dict[str, Any]) -> None:
    """Write the two configuration files again if they differ, with no path that leads to the old folder."""
    config |= settings
    description |= {key: value for key, value in settings.items() if key in description}
    files[CONFIG] = files.pop(folder.config_name)
    for name, new, old in (
        (CONFIG, config, folder.config),
        (folder.description_name, description, folder.description),
    ):
        new.pop("base_dir", None)
        if new != old:
            files[name] = [(0, [json.dumps(new, indent=4).encode()])]


def _write(folder: Path, files: Files) -> None:
    for name, patches in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            for offset, parts in patches:
                file.seek(offset)
                file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())


def _verify(model: MNNForCausalLM, staged: Path, files: Files, rounded: bool) -> float:
    """Load what was written, and compare it with the model."""
    folder = Folder(staged)
    for name, data in model.source.folder.files.items():
        if len(patches := files.get(name, [])) == 1 and patches[0][1][0] is data:
            folder.files[name] = data  # A plain copy, which would take as much memory again.
    written = load_model(folder, folder.name("llm_model"))
    ids = torch.linspace(0, model.config.vocab_size - 1, _CHECK_TOKENS, device="cpu").long()[None]
    modes = {module: module.training for module in model.modules()}
    try:
        expected = model.eval()(ids.to(model.device), use_cache=False).logits
    finally:
        for module, mode in modes.items():
            module.training = mode
    found = written(ids, use_cache=False).logits
    error = float((found - expected.cpu().float()).abs().max() / found.abs().max())
    if not rounded and not error <= max(1e-3, 32 * torch.finfo(expected.dtype).eps):
        raise MNNError(
            f"the folder's logits would differ from the model's by {error:.1e} of the largest: "
            "it has a hook, a layer or an edit that the graph cannot express"
        )
    return error
