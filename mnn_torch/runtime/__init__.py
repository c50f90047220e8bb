"""The real MNN runtime, kept in a child process because a bad graph kills the interpreter."""

from .process import MNNProcess, MNNRuntimeError, MNNTimeoutError

__all__ = ["MNNProcess", "MNNRuntimeError", "MNNTimeoutError"]
