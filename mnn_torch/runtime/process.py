"""A child process that runs functions which use MNN, and survives their crashes."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any, Self, TypeVar

from ..format.errors import MNNError, printable

T = TypeVar("T")


class MNNRuntimeError(MNNError):
    """The MNN runtime refused a model, crashed on it or did not finish."""


class MNNTimeoutError(MNNRuntimeError):
    """The MNN runtime did not finish in time."""


class MNNProcess:
    """Calls module-level functions in a child interpreter, which starts on demand and after a crash."""

    def __init__(self, timeout: float = 600.0) -> None:
        self.timeout = timeout
        self._child: subprocess.Popen[bytes] | None = None
        self._console: IO[bytes]

    def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Return ``function(*args, **kwargs)`` as computed in the child."""
        # As plain bytes, the child reads all of it even if it cannot unpickle it, so the write ends.
        request = pickle.dumps((function, args, kwargs))
        child = self._child or self._start()
        assert child.stdin and child.stdout
        self._console.seek(0)  # The child shares this position.
        self._console.truncate()
        watchdog = threading.Timer(self.timeout, child.kill)
        watchdog.start()
        late = False
        try:
            pickle.dump(request, child.stdin)
            child.stdin.flush()
            failure, result = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = child.wait()
            late = watchdog.finished.wait(0.1)
            failure = f"did not finish in {self.timeout:g} s" if late else f"crashed with status {status}"
        except BaseException:
            self.close()
            raise
        finally:
            watchdog.cancel()
        if failure is None:
            return result
        self._console.seek(0)
        said = " | ".join(self._console.read().decode(errors="replace").strip().splitlines()[-3:])
        self.close()  # MNN's global state is not to be trusted after a failure.
        kind = MNNTimeoutError if late else MNNRuntimeError
        raise kind(f"MNN {failure}" + (f"; it printed: {printable(said)}" if said else ""))

    def _start(self) -> subprocess.Popen[bytes]:
        self._console = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._console,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        return self._child

    def close(self) -> None:
        """End the child, if one is running."""
        if self._child:
            self._child.kill()
            self._child.communicate()
            self._console.close()
            self._child = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # MNN prints to standard output, which carries the replies.
    requests = os.fdopen(0, "rb")
    reply: tuple[str | None, Any]
    while requests.peek(1):
        try:
            function, args, kwargs = pickle.loads(pickle.load(requests))
            reply = (None, function(*args, **kwargs))
        except Exception as error:
            reply = (f"failed: {printable(str(error))}", None)
        pickle.dump(reply, replies)
        replies.flush()
