"""Token tables, which are no part of the graph: a file of their own, or the bytes of the head's weights."""

from typing import Any

import numpy as np
import torch

from .folder import Folder
from .matrices import Encoding, PackedMatrix

_FIELDS = ("weight_offset", "alpha_offset", "alpha_size", "quant_bit", "quant_block")
_NOTHING = np.empty(0, np.uint8)


def token_table(folder: Folder, width: int, head: PackedMatrix | None) -> PackedMatrix:
    """The embeddings. Tied ones are ``head`` itself."""
    layout = _layout(folder, "tie_embeddings")
    if layout is None or not layout["weight_offset"]:
        return _table(folder, folder.name("embedding_file"), width, "tie_embeddings")
    weights = folder.name("llm_weight")
    start = folder.data(weights).ctypes.data
    if head is not None:
        stored = [head.codes.data_ptr() - start, head.encoding.bits]
        if [layout["weight_offset"], layout["quant_bit"]] == stored:
            if layout["quant_bit"] == 16:
                return head
            table = _table(folder, weights, width, "tie_embeddings")
            if table.scales.data_ptr() == head.scales.data_ptr() and table.encoding == head.encoding:
                return head
    raise folder.bad_setting(
        "tie_embeddings", f"does not describe the head's weights in {weights}: were they rewritten?"
    )


def per_layer_table(folder: Folder) -> PackedMatrix:
    """Gemma's second table, which feeds every layer."""
    if (width := folder.get("ple_embed_dim", 0)) < 1:
        raise folder.bad_setting("ple_embed_dim", "must be positive")
    return _table(folder, folder.name("ple_embed_file"), width, "ple_quant")


def table_file(table: PackedMatrix | torch.Tensor) -> tuple[str, list[Any], dict[str, Any] | None]:
    """The name, the contents and the ``tie_embeddings`` of a file that holds ``table``."""
    if isinstance(table, torch.Tensor):
        parts, name = [table.cpu().clamp(-65504, 65504).half().numpy()], "fp16"
        layout: dict[str, Any] = dict(zip(_FIELDS, (0, 0, 0, 16, 0), strict=True))
    else:
        e, parts = table.encoding, [table.codes.cpu().numpy(), table.scales.cpu().numpy()]
        name = "fp16" if e.bits == 16 else f"int{e.bits}"
        layout = dict(zip(_FIELDS, (0, parts[0].size, parts[1].size, e.bits, e.block), strict=True))
        layout["alpha_dtype"] = "fp16" if e.floats == torch.float16 else "fp32"
    return f"embeddings_{name}.bin", parts, layout


def _layout(folder: Folder, key: str) -> dict[str, Any] | None:
    value = folder.raw(key)
    if isinstance(value, list):  # Older exports.
        if len(value) < len(_FIELDS):
            return None
        value = dict(zip(_FIELDS, value, strict=False), alpha_dtype="fp16" if any(value[5:6]) else "fp32")
    if not value:
        return None
    layout = dict.fromkeys(_FIELDS, 0) | value if isinstance(value, dict) else {}
    if not all(type(layout.get(field)) is int and layout[field] >= 0 for field in _FIELDS):
        raise folder.bad_setting(key, f"must hold the integers {', '.join(_FIELDS)}")
    return layout


def _table(folder: Folder, name: str, width: int, key: str) -> PackedMatrix:
    """See ``transformers/llm/engine/src/diskembedding.cpp``."""
    data, layout = folder.data(name), _layout(folder, key)
    if layout is None or layout["quant_bit"] == 16:
        if not len(data) or len(data) % (2 * width):
            raise folder.error(name, f"its {len(data):,} bytes are not whole rows of {width} (truncated?)")
        floats = torch.float16 if layout else torch.bfloat16
        return PackedMatrix(Encoding(width, 16, floats=floats), data, _NOTHING)
    start, middle, size, bits, block = (layout[field] for field in _FIELDS)
    if len(data) < middle + size:
        raise folder.error(name, f"too short (truncated?): {len(data):,} bytes, expected {middle + size:,}")
    floats = torch.float16 if layout.get("alpha_dtype") == "fp16" else torch.float32
    if 1 <= bits <= 8 and not width * bits % 8 and not width % (block or width):
        for offsets in (True, False):
            encoding = Encoding(width, bits, block or width, 1 << (bits - 1), offsets, floats)
            rows, extra = divmod(middle - start, encoding.code_bytes)
            if rows > 0 and not extra and rows * encoding.scale_bytes == size:
                return PackedMatrix(encoding, data[start:middle], data[middle : middle + size])
    raise folder.bad_setting(key, f"does not describe a table with rows of {width}")
