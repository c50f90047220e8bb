"""The files of an MNN-LLM folder, and the settings that name them."""

import json
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, Self, TypeVar

import numpy as np

from ..format.errors import MNNError, printable
from ..format.external import inline
from ..format.files import open_regular, parse_model
from ..format.foreign import HEAD, download_stub
from ..format.graphs import check_weight_total
from ..format.schema import Net
from ..format.schema.record import UInt8Array

T = TypeVar("T")

CONFIG = "config.json"
_DEFAULT_NAMES = {
    "llm_config": "llm_config.json",
    "llm_model": "llm.mnn",
    "llm_weight": "llm.mnn.weight",
    "embedding_file": "embeddings_bf16.bin",
    "tokenizer_file": "tokenizer.txt",
    "context_file": "context.json",
}
_COMPANIONS = ("*.mnn", "*.mnn.weight", "*embeddings*.bin", "LICENSE*", "NOTICE*")
_OTHER_PARTS = {"is_visual": "vision", "is_audio": "audio", "has_talker": "speech"}
_LARGEST_COPIED = 2**24
_KINDS = {str: "text", int: "an integer", float: "a number", bool: "true or false", dict: "an object"}


class Folder:
    """Every file that MNN's engine may read, as it was when the folder was opened.

    Large files are mapped, and writes to a mapping never reach the disk.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        path = Path(source).absolute()
        if not path.exists():
            raise MNNError(f"{printable(str(path), 1000)}: missing: no such folder")
        if not path.is_dir() and path.suffix != ".json":
            raise MNNError(f"{printable(str(path), 1000)}: expected a folder, or the config.json in one")
        self.path, self.config_name = (path, CONFIG) if path.is_dir() else (path.parent, path.name)
        self.files: dict[str, UInt8Array] = {}
        self.config = self.json(self.config_name)
        self.description: dict[str, Any] = {}
        self.description_name = self.name("llm_config")
        self.description = self.json(self.description_name)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def get(self, key: str, default: T) -> T:
        """A setting, which must have the type of ``default``. As in MNN, the description's wins."""
        value, kind = self.raw(key), type(default)
        if value is None:
            return default
        if kind in (int, float) and type(value) in (int, float):
            fits = abs(value) < 2**63 and (kind is float or value == int(value))
        else:
            fits = type(value) is kind
        if not fits:
            raise self.bad_setting(key, f"must be {_KINDS.get(kind, 'a list')}, got {printable(repr(value))}")
        return kind(value)  # type: ignore[call-arg]

    def raw(self, key: str) -> Any:
        return self.description.get(key, self.config.get(key))

    def bad_setting(self, key: str, problem: str) -> MNNError:
        name = self.description_name if key in self.description else self.config_name
        return self.error(name, f"'{key}' {problem}")

    def error(self, name: str, problem: object) -> MNNError:
        return MNNError(f"{printable(str(self.path / name), 1000)}: {problem}")

    @contextmanager
    def blame(self, name: str) -> Iterator[None]:
        """Name this file in any error about the folder that names none yet."""
        try:
            yield
        except MNNError as error:
            if str(error).startswith(printable(str(self.path), 1000)):
                raise
            raise self.error(name, error) from error

    def name(self, key: str) -> str:
        """The file that a setting names, relative to the folder."""
        text = self.get(key, _DEFAULT_NAMES.get(key, ""))
        if (name := relative_name(text)) is None:
            raise self.bad_setting(key, f"must name a file inside the folder, got '{printable(text)}'")
        return name

    def data(self, name: str) -> UInt8Array:
        if name not in self.files:
            with self.blame(name):
                self.files[name] = self._read(name)
        return self.files[name]

    def json(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self.data(name).tobytes())
        except (ValueError, RecursionError) as error:
            raise self.error(name, f"not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise self.error(name, "expected a JSON object")
        return value

    def graph(self, name: str) -> Net:
        """The records of a graph, which point into the weight file."""
        with self.blame(name):
            return parse_model(self.data(name).tobytes())

    def graph_with_weights(self, name: str) -> Net:
        """The same, with views of the weight file in place of the offsets."""
        net, weights = self.graph(name), self.name("llm_weight")

        def fetch(path: str, offset: int, size: int) -> Any:
            if path:
                raise self.error(
                    name, "a layer names a side file of its own, which MNN's exporter never does"
                )
            data = self.data(weights)
            if offset + size > len(data):
                problem = f"too short (truncated?): {len(data):,} bytes, expected at least {offset + size:,}"
                raise self.error(weights, problem)
            return data[offset : offset + size]

        with self.blame(name):
            external = inline(net, fetch)
        try:
            check_weight_total(net, sum(map(len, self.files.values())))
        except MNNError as error:
            raise (self.mismatch(name, error) if external else self.error(name, error)) from None
        return net

    def mismatch(self, graph: str, problem: object) -> MNNError:
        return self.error(self.name("llm_weight"), f"it does not belong with {printable(graph)}: {problem}")

    def other_parts(self) -> list[str]:
        """What the folder holds besides the text model."""
        return [part for key, part in _OTHER_PARTS.items() if self.raw(key)]

    def open_companions(self) -> None:
        """Open what else belongs in a copy of the folder: other graphs, licences and named files."""
        named = [value for value in (self.config | self.description).values() if isinstance(value, str)]
        found = [path.name for pattern in _COMPANIONS for path in sorted(self.path.glob(pattern))]
        for name in filter(None, map(relative_name, (*named, *_DEFAULT_NAMES.values(), *found))):
            for candidate in (name, f"{name}.weight"):
                with suppress(MNNError):
                    self._confine(candidate)  # Or a link would carry a private file into the copy.
                    self.data(candidate)

    def _read(self, name: str) -> UInt8Array:
        try:
            with open_regular(self._locate(name)) as file:
                if what := download_stub(file.read(HEAD)):
                    raise MNNError(f"this is {what}")
                if os.fstat(file.fileno()).st_size > _LARGEST_COPIED:
                    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
                file.seek(0)
                return np.frombuffer(bytearray(file.read()), np.uint8)
        except OSError as error:
            raise MNNError(f"cannot be read: {error.strerror}") from None

    def _locate(self, name: str) -> Path:
        """A file under one of MNN's own names is the user's to link anywhere."""
        usual = name in (self.config_name, "tokenizer.mtok", *_DEFAULT_NAMES.values())
        return self.path / name if usual else self._confine(name)

    def _confine(self, name: str) -> Path:
        """A link may leave the folder only for where the configuration's does, as in a hub's cache."""
        target = Path(os.path.realpath(self.path / name))
        if target.is_relative_to(os.path.realpath(self.path)):
            return target
        if target.parent == Path(os.path.realpath(self.path / self.config_name)).parent:
            return target
        raise MNNError("it is a link that leaves the folder; copy the file there")


def relative_name(text: str) -> str | None:
    """``text`` as a path below a folder, or None if it is not one."""
    path = PurePosixPath(text.replace("\\", "/"))
    plain = text.isprintable() and ":" not in text and not path.is_absolute() and ".." not in path.parts
    return str(path) if plain and path.parts else None
