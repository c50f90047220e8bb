"""Calling torch's exporters, which are loud and fail in many ways."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

from ..format.errors import MNNError, printable


@contextlib.contextmanager
def explained(kind: type[MNNError], what: str) -> Iterator[None]:
    """Turn the many error types of an exporter or a runtime into one, with the first cause in a line."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise kind(f"{what}: {printable(str(cause).strip().partition(chr(10))[0], 400)}") from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The exporters warn and log about their own insides, and print whole graphs when they fail."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
