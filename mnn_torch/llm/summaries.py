"""What a folder holds, without importing its graph."""

import os
from collections import Counter
from typing import Any

from ..format.errors import printable
from ..format.graphs import all_ops
from ..format.weights import storage
from ..importer.walk import needed_ops, unsupported_ops
from . import records
from .embeddings import token_table
from .folder import Folder
from .matrices import layer_matrix


def describe(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The facts about a folder, ready for JSON."""
    folder = Folder(source)
    graph = folder.name("llm_model")
    net = folder.graph_with_weights(graph)
    weights: Counter[str] = Counter()
    head, packed_head = records.head_of(net.oplists), None
    with folder.blame(graph):
        for op in filter(records.is_linear, all_ops(net)):
            rows, columns = op.main.common.output_count, op.main.common.input_count
            matrix = layer_matrix(op.main, rows, columns)
            weights[str(matrix.encoding) if matrix else storage(op)] += rows * columns
            packed_head = matrix if op is head else packed_head
        unsupported = unsupported_ops(net, needed_ops(net.oplists, [records.logits_of(net)]))
    width = folder.get("hidden_size", head.main.common.input_count if head else 1)
    table = token_table(folder, max(width, 1), packed_head)
    folder.data(folder.name("tokenizer_file"))
    folder.open_companions()
    return {
        "folder": str(folder.path),
        "architecture": folder.get("model_type", "unknown"),
        "layers": folder.get("layer_nums", 0),
        "hidden_size": width,
        "vocabulary": table.rows,
        "graph": graph,
        "weights": dict(weights.most_common()),
        "embeddings": "tied" if table is packed_head else str(table.encoding),
        "tokenizer": folder.name("tokenizer_file"),
        "other_parts": folder.other_parts(),
        "unsupported_ops": {kind: len(layers) for kind, layers in unsupported.items()},
        "ops": dict(Counter(op.type.name for op in all_ops(net)).most_common()),
        "files": {name: len(data) for name, data in sorted(folder.files.items())},
    }


def as_text(facts: dict[str, Any]) -> str:
    """A line for each fact that is not empty."""
    lines = []
    for key, value in facts.items():
        if isinstance(value, dict):
            value = [f"{name} ({number:,}{' bytes' * (key == 'files')})" for name, number in value.items()]
        if value:
            text = ", ".join(value) if isinstance(value, list) else str(value)
            lines.append(f"{key.replace('_', ' ').capitalize():<16} {printable(text, 2000)}")
    return "\n".join(lines)
