"""MNN's file format: bytes to typed records and back, and the weight codecs. Nothing here needs torch."""

from .errors import MNNError
from .external import externalize
from .files import ModelFile, Source, open_model
from .reader import read
from .writer import write

__all__ = ["MNNError", "ModelFile", "Source", "externalize", "open_model", "read", "write"]
