"""Naming the files that people mistake for an MNN model or its side file."""

import re

_CONVERT = "convert it with MNN's converter first"
_STUBS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data itself; run 'git lfs pull'",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|meta|script|\?xml)": (
        "a web page; download the raw file instead"
    ),
}
_FORMATS = {
    **_STUBS,
    rb"....TFL3": f"a TFLite model; {_CONVERT}",
    # A small ir_version, then a later field of ModelProto.
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": f"an ONNX model; {_CONVERT}",
    rb"PK(\x03\x04|\x05\x06)": "a zip archive or a PyTorch checkpoint; unpack or convert it first",
    rb"\x1f\x8b\x08": "a gzip archive; unpack it first",
    rb"BZh[1-9]|\xfd7zXZ|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd|.{257}ustar": "an archive; unpack it first",
    rb"\x89PNG|\xff\xd8\xff|GIF8": "an image, not a model",
    rb"\x93NUMPY": "a NumPy array, not a model",
    rb"GGUF": "a GGUF model, not an MNN model",
    rb'....\0\0\0\0\{"': "a safetensors file, not an MNN model",
    rb'\s*\{\s*"': "JSON text, not a binary MNN model",
    rb"[\t\n\r -~]{4,}\Z": "text, not an MNN model",
}
HEAD = 512
"""How many leading bytes are looked at."""


def foreign_format(data: bytes) -> str | None:
    """What a file that did not parse is instead, if its start tells."""
    return _first_match(_FORMATS, data)


def download_stub(data: bytes) -> str | None:
    """What a failed download left in place of a side file, which has no header of its own."""
    return _first_match(_STUBS, data)


def _first_match(patterns: dict[bytes, str], data: bytes) -> str | None:
    return next((name for start, name in patterns.items() if re.match(start, data[:HEAD], re.DOTALL)), None)
