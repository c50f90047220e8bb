"""The other files of a language model's folder, which find weights in its side file by their offsets."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..format import MNNError, read
from ..format.errors import printable
from ..format.graphs import all_ops
from .packing import Packed, side_path

_TIE_FIELDS = ("weight_offset", "alpha_offset", "alpha_size")


def check_offsets(path: Path, packed: Packed, adapters: bool = True) -> None:
    """Raise if the folder of the model at ``path`` would misread the side file of ``packed`` in its place."""
    side = side_path(path)
    if not (packed.parts and side.is_file() and (path.parent / "llm_config.json").is_file()):
        return
    settings = _settings(path.parent / "config.json") | _settings(path.parent / "llm_config.json")
    if Path(str(settings.get("llm_weight", "llm.mnn.weight"))).name != side.name:
        return
    readers = {"llm_config.json": list(_tied_embeddings(settings))}
    for other in sorted(path.parent.glob("*.mnn")) if adapters else ():
        if other != path and other.is_file() and not side_path(other).exists():
            readers[other.name] = list(_external_data(other))
    with side.open("rb") as old:
        for name, spans in readers.items():
            if not all(packed.holds(old, offset, size) for offset, size in spans):
                raise MNNError(
                    f"'{printable(name)}' finds weights in '{printable(side.name)}' by their offsets, and "
                    "would no longer find the same ones; mnn_torch.llm.save writes the whole folder"
                )


def _settings(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and isinstance(settings := json.loads(path.read_bytes()), dict):
            return settings
    return {}


def _tied_embeddings(settings: dict[str, Any]) -> Iterator[tuple[int, int]]:
    """The offset and the size of the head's codes and scales, if they are the embeddings too."""
    tie = settings.get("tie_embeddings")
    fields: Any = [tie.get(key) for key in _TIE_FIELDS] if isinstance(tie, dict) else tie
    if isinstance(fields, list) and [type(x) for x in fields[:3]] == [int] * 3 and fields[0] > 0:
        codes, scales, size = fields[:3]
        yield codes, max(scales + size - codes, 1)


def _external_data(path: Path) -> Iterator[tuple[int, int]]:
    with contextlib.suppress(MNNError, OSError):
        for op in all_ops(read(path.read_bytes())):
            external: Any = getattr(op.main, "external", ())
            if len(external) > 1:
                yield external[0], sum(external[1:])
