"""Replacing a model and its side file so that, at every moment, the pair on disk is one whole model."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from ..format import MNNError, write
from ..format.external import externalize
from ..format.schema import Net

_LARGEST_INLINE = 2**30


def write_model(path: Path, net: Net, side_file: bool | None) -> int:
    """Write ``net``, and return its size in bytes. Without ``side_file``, its size decides on one."""
    lean, parts = externalize(net)
    size = sum(part.nbytes for part in parts)
    external = size > 0 and (size > _LARGEST_INLINE if side_file is None else side_file)
    content = write(lean if external else net)
    side = path.with_name(f"{path.name}.weight")
    try:
        if not external:
            _replace(path, content)
            return len(content)
        if path.exists() and side.exists():
            _replace_pair(path, side, net, content, parts, size)
        else:
            _replace(side, *parts)
            _replace(path, content)
    except OSError as error:
        raise MNNError(error.strerror or str(error)) from error
    return len(content) + size


def _replace_pair(
    path: Path, side: Path, net: Net, content: bytes, parts: Sequence[memoryview], size: int
) -> None:
    """No call renames two files at once, so for a while the side file holds both models' weights."""
    old_size = side.stat().st_size
    start = max(old_size, size)
    staged = write(externalize(net, start)[0])
    with replacing(side) as both, side.open("rb") as old:
        shutil.copyfileobj(old, both)
        both.seek(start)
        both.writelines(parts)
    try:
        _replace(path, staged)
    except BaseException:
        if path.read_bytes() != staged:
            os.truncate(side, old_size)
        raise
    # The new model is in place. What follows only makes it smaller, so a full disk here is no failure.
    with contextlib.suppress(OSError):
        with side.open("r+b") as file:
            file.writelines(parts)
            _sync(file)
        _replace(path, content)
        os.truncate(side, size)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of ``path`` once the block has ended well."""
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, temporary)
            yield file
            _sync(file)
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def _replace(path: Path, *parts: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.writelines(parts)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
