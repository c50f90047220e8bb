"""Replacing a model and its side file so that, at every moment, the pair on disk is one whole model."""

import contextlib
import errno
import functools
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..format import MNNError, write
from ..format.external import externalize
from ..format.schema import Net
from .folders import check_offsets
from .packing import Packed, pack, side_path


def write_model(path: Path, net: Net, side_file: bool | None) -> None:
    """Write ``net`` unchecked. Without ``side_file``, its size decides on one."""
    write_packed(path, pack(net, side_file))


def write_packed(path: Path, packed: Packed) -> None:
    """Write the model, and its side file if it has one."""
    side = side_path(path)
    try:
        _status(path)
        check_offsets(path, packed)
        if not packed.parts:
            _replace(path, path, packed.content)
        # A linked model without a side file of its own has been reading its target's.
        elif path.exists() and (old := side if _status(side) else side_path(path.resolve())).is_file():
            _replace_pair(path, side, old, packed)
        else:
            _replace(side, path, *packed.parts)
            _replace(path, path, packed.content)
    except OSError as error:
        where = "its side file: " if error.filename == str(side) else ""
        raise MNNError(where + (error.strerror or str(error))) from error


def _replace_pair(path: Path, side: Path, old_side: Path, packed: Packed) -> None:
    """No call renames two files at once, so for a while the side file holds both models' weights."""
    old_size = old_side.stat().st_size
    start = max(old_size, packed.side_size)
    staged = write(externalize(packed.net, start)[0])
    with contextlib.ExitStack() as stack:
        with replacing(side, path) as new, old_side.open("rb") as old:
            shutil.copyfileobj(old, new)
            new.seek(start)
            new.writelines(packed.parts)
            both = os.dup(new.fileno())  # With a read-only mode it could not be opened again.
            stack.callback(os.close, both)
        try:
            _replace(path, path, staged)
        except BaseException:
            if path.read_bytes() != staged:
                os.truncate(both, old_size)
            raise
        # The new model is in place. What follows only makes it smaller, so a full disk here is no failure.
        with contextlib.suppress(OSError):
            with open(both, "wb", closefd=False) as file:
                file.seek(0)
                file.writelines(packed.parts)
                _sync(file)
            _replace(path, path, packed.content)
            os.truncate(both, packed.side_size)


@contextlib.contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[BinaryIO]:
    """A new file that takes the place of ``path`` once the block has ended well.

    It gets the mode and the owner of ``like`` or, if there is none, of the file that it replaces.
    """
    own = _status(path)
    old = (like and _status(like)) or own
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        # Private until it has its mode: whoever opened it before that could read on.
        with open(temporary, "xb", opener=functools.partial(os.open, mode=0o600 if old else 0o666)) as file:
            if old:
                _copy_access(old, temporary)
            yield file
            _sync(file)
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def _status(path: Path) -> os.stat_result | None:
    """Of the regular file at ``path``, or None if nothing is there. A rename would destroy anything else."""
    if not os.path.lexists(path):
        return None
    if not path.is_file():
        what = "a directory" if path.is_dir() else "not a regular file or a link to one"
        raise OSError(errno.EINVAL, f"it is {what}", str(path))
    return path.stat()


def _copy_access(old: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(old.st_mode)
    # Only root may give a file away, but anyone may give it one of their own groups.
    for owner in (old.st_uid, -1) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(path, owner, old.st_gid)
            break
    if path.stat().st_gid != old.st_gid:  # Another group gets no more than everyone had.
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    path.chmod(mode)


def _replace(path: Path, like: Path, *parts: bytes | memoryview) -> None:
    with replacing(path, like) as file:
        file.writelines(parts)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
