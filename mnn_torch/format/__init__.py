"""MNN's file format: bytes to typed records and back, and the weight codecs. Nothing here needs torch."""

from .errors import MNNError
from .reader import read
from .writer import write

__all__ = ["MNNError", "read", "write"]
