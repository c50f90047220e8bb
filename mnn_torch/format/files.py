"""Opening a model: from a path, bytes or a binary file to checked records with all their weights."""

import os
import stat
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from . import limits
from .errors import MNNError, printable
from .external import inline
from .foreign import HEAD, download_stub, foreign_format
from .fused import unfuse
from .graphs import all_ops, check_graphs, check_weight_total
from .reader import read
from .schema import Net

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

_MAX_LINKS = 40


@dataclass(frozen=True)
class ModelFile:
    """A model whose side-file data, if it had any, is in its records."""

    net: Net
    name: str
    """The path, safe to print, or "<bytes>" or "<file>"."""
    size: int
    """Bytes in the model and in the side files that it used."""
    external: bool
    """Whether weights came from a side file."""
    path: Path | None = None
    side_files: tuple[Path, ...] = ()
    """Those that were read, with links resolved."""


def open_model(source: Source) -> ModelFile:
    """Read and check a model. Every problem with it is an :class:`MNNError` that names it and the cause."""
    path = _path(source)
    name = printable(str(path), 1000) if path else "<file>" if hasattr(source, "read") else "<bytes>"
    try:
        data = _contents(source)
        net = parse_model(data)
        with ExitStack() as stack:
            side_files = _SideFiles(path, stack)
            external = inline(net, side_files.fetch)
        size = len(data) + side_files.size
        check_weight_total(net, size)
    except MNNError as error:
        raise MNNError(f"{name}: {error}") from None
    except OSError as error:
        raise MNNError(f"{name}: cannot be read: {error.strerror or error}") from error
    return ModelFile(net, name, size, external, path and path.absolute(), tuple(side_files.files))


def side_file_paths(path: Path) -> set[Path]:
    """Where the side files of the model at ``path`` are, without reading them. Empty for a bad model."""
    try:
        ops = all_ops(read(_contents(path)))
        names = {op.external_path for op in ops if len(getattr(op.main, "external", ())) > 1}
        return {_locate(path, name) for name in names}
    except MNNError:
        return set()


def _path(source: Source) -> Path | None:
    if isinstance(source, str | os.PathLike):
        return Path(os.fsdecode(source))
    # Only a real file's name is a path: that of an archive member is not.
    name = getattr(source, "name", None)
    try:
        if isinstance(name, str) and os.path.samestat(os.fstat(source.fileno()), os.stat(name)):  # type: ignore[union-attr]
            return Path(name)
    except (AttributeError, OSError, ValueError):
        pass
    return None


def _contents(source: Source) -> bytes | memoryview:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        with open_regular(Path(os.fsdecode(source))) as file:
            if os.fstat(file.fileno()).st_size > limits.MAX_FILE_SIZE:
                raise MNNError("larger than the limit of 2 GiB for a model file; is it a side file?")
            return np.fromfile(file, np.uint8).data  # In huge pages, which fill in half the time.
    if not hasattr(source, "read"):
        raise TypeError(f"expected a path, bytes or a binary file, got {type(source).__name__}")
    try:
        if isinstance(source.read(0), str):
            raise MNNError("opened as text; open it with mode 'rb'")
        return bytes(source.read())
    except (ValueError, EOFError) as error:
        raise MNNError(f"cannot be read: {error}") from None


def open_regular(path: Path) -> BinaryIO:
    """Open a regular file. Opening a FIFO would block, and a device may never end."""
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            raise MNNError("a directory, not a file" if stat.S_ISDIR(mode) else "not a regular file")
        return path.open("rb")
    except (FileNotFoundError, ValueError):
        raise MNNError("missing: no such file") from None
    except OSError as error:
        raise MNNError(f"cannot be read: {error.strerror}") from None


def parse_model(data: bytes | memoryview) -> Net:
    """Checked records in the ops of MNN 3.6.1, which still point into their side file."""
    if not data:
        raise MNNError("the file is empty")
    try:
        net = read(data)
        check_graphs(net)
    except MNNError:
        if what := foreign_format(bytes(data[:HEAD])):
            raise MNNError(f"this is {what}") from None
        raise
    return unfuse(net)


class _SideFiles:
    """The side files of one model."""

    def __init__(self, model: Path | None, stack: ExitStack) -> None:
        self.model, self.stack = model, stack
        self.paths: dict[str, Path] = {}
        self.files: dict[Path, tuple[BinaryIO, int]] = {}
        self.size = self.fetched = 0

    def fetch(self, external_path: str, offset: int, size: int) -> bytes:
        if self.model is None:
            raise MNNError("its weights are in a .weight side file, so it must be loaded by its path")
        name = external_path or self.model.name + ".weight"
        try:
            if name not in self.paths:
                self.paths[name] = _locate(self.model, external_path)
            file, length = self.files.get(self.paths[name]) or self.open(self.paths[name])
            if offset + size > length:
                raise MNNError(
                    f"too short (truncated?): {length:,} bytes, expected at least {offset + size:,}"
                )
            self.fetched += size
            if self.fetched > limits.MAX_EXPANSION * self.size + limits.EXPANSION_SLACK:
                raise MNNError(
                    f"shared offsets expand past the limit of {limits.MAX_EXPANSION} times its size"
                )
            file.seek(offset)
            if len(data := file.read(size)) < size:
                raise MNNError("truncated while it was being read")
        except MNNError as error:
            raise MNNError(f"side file '{printable(name)}': {error}") from None
        return data

    def open(self, path: Path) -> tuple[BinaryIO, int]:
        file = self.stack.enter_context(open_regular(path))
        if what := download_stub(file.read(HEAD)):
            raise MNNError(f"this is {what}")
        length = os.fstat(file.fileno()).st_size
        self.size += length
        self.files[path] = file, length
        return file, length


def _locate(model: Path, external_path: str) -> Path:
    """The side file beside the model, as in MNN, or else beside a file that the model is a link to."""
    places = [(name, external_path or name.name + ".weight") for name in _link_chain(model)]
    found = (place for place in places if os.path.lexists(place[0].parent / place[1]))
    model, name = next(found, places[0])
    # The usual name is the user's to link anywhere. Any other is the file's choice, so it is not trusted.
    return (
        Path(os.path.realpath(model.parent / name))
        if name == model.name + ".weight"
        else _confine(model, name)
    )


def _link_chain(path: Path) -> list[Path]:
    """``path``, then each path that it leads to through symbolic links."""
    chain = [path]
    while chain[-1].is_symlink() and len(chain) < _MAX_LINKS:
        chain.append(chain[-1].parent / chain[-1].readlink())
    return chain


def _confine(model: Path, name: str) -> Path:
    """Resolve ``name`` beside the model, or refuse it.

    When the model is itself a link, as in a Hugging Face cache, a link beside it may lead to the folder
    that the model's link leads to.
    """
    try:
        folder = Path(os.path.realpath(model.parent))
        target = Path(os.path.realpath(folder / name))
    except ValueError:
        raise MNNError("not a valid path") from None
    beside = Path(os.path.normpath(folder / name)).is_relative_to(folder) and ".." not in Path(name).parts
    if target.is_relative_to(folder) or (beside and target.parent == Path(os.path.realpath(model)).parent):
        return target
    raise MNNError("it lies outside the model's folder; copy it there")
