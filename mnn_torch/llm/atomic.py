"""Replacing a folder so that its name never leads to a part of one."""

import contextlib
import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

_CURRENT_FOLDER, _EXCHANGE = -100, 2


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """An empty folder that takes the place of ``path`` once the block has ended well.

    What the old folder holds under other names is carried over.
    """
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{secrets.token_hex(8)}.tmp")
    staged.mkdir(0o700 if path.exists() else 0o777)
    try:
        yield staged
        if not path.exists():
            staged.rename(path)
            return
        _carry_over(path, staged)
        is_current = Path.cwd() == path
        _exchange(staged, path)
        if is_current:
            os.chdir(path)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _carry_over(old: Path, new: Path) -> None:
    for entry in old.iterdir():
        target = new / entry.name
        if entry.is_dir() and not entry.is_symlink():
            target.mkdir(exist_ok=True)
            _carry_over(entry, target)
        elif target.exists():
            if entry.is_file() and target.is_file():
                shutil.copymode(entry, target)
        elif entry.is_symlink():
            target.symlink_to(entry.readlink())
        else:
            try:
                os.link(entry, target)
            except OSError:  # Not every file system has hard links.
                shutil.copy2(entry, target)
    shutil.copymode(old, new)


def _exchange(first: Path, second: Path) -> None:
    """Swap two folders: in one step where the system can, and otherwise in three renames."""
    a, b = os.fsencode(first), os.fsencode(second)
    library = None if sys.platform == "win32" else ctypes.CDLL(None)
    if library and hasattr(library, "renameat2"):
        if not library.renameat2(_CURRENT_FOLDER, a, _CURRENT_FOLDER, b, _EXCHANGE):
            return
    elif library and hasattr(library, "renamex_np") and not library.renamex_np(a, b, _EXCHANGE):
        return
    aside = second.with_name(f"{second.name}.{secrets.token_hex(4)}.old")
    second.rename(aside)
    try:
        first.rename(second)
    except BaseException:
        aside.rename(second)
        raise
    aside.rename(first)
