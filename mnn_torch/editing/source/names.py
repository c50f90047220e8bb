"""Short identifiers from a file's names. Only ASCII letters and digits of a name ever reach the code."""

import builtins
import keyword
import re
from collections import Counter
from collections.abc import Collection, Sequence

from torch import nn

from ...format.schema import OpType

Path = tuple[str, ...]

RESERVED = frozenset({*keyword.kwlist, *dir(builtins), "self", "torch", "nn", "F", "ops", "l", "Net"})
"""What no variable or class may be called."""
ATTRIBUTES = frozenset({*keyword.kwlist, *dir(nn.Module()), "self", "input_names", "output_names", "run_one"})
"""What no layer may be called."""

_LONGEST = 28
_DEEPEST = 12
_OPS = {name.lower() for name in OpType.__members__} | {
    *("conv", "conv1d", "conv2d", "convtranspose", "gemm", "biasadd", "readvariableop", "fusedbatchnorm"),
    *("fusedbatchnormv", "batchnormalization", "layernormalization", "add", "addv", "sub", "mul", "div"),
    *(
        "weight",
        "kernel",
        "clip",
        "leakyrelu",
        "maxpool",
        "avgpool",
        "averagepool",
        "globalaveragepool",
        "constant",
        "mean",
    ),
}
_SUFFIXES = re.compile(r"(_output_\d+|_+matmul_converted|:\d+)+$", re.IGNORECASE)
_GENERATED = re.compile(r"\d+|onnx::.*|(input|x|out)\.\d+|.*_tr4.*|[A-Z][A-Za-z0-9]*\d")


def path_of(name: str) -> Path:
    """The scopes in a layer's name, then its own part. Empty for a name that a tool has counted up.

    >>> path_of("/stem/Conv_output_0"), path_of("res3_block0_conv_dw"), path_of("onnx::Add_504")
    (('stem', 'Conv'), ('res3', 'block0', 'conv_dw'), ())
    """
    name = _SUFFIXES.sub("", name.partition(";")[0][-400:])  # TFLite joins the names of fused ops.
    if _GENERATED.fullmatch(name):
        return ()
    if "/" in name:
        parts = name.split("/")
    elif "." in name:
        parts = re.split(r"\.(?!\d)", name)
    else:
        parts = re.split(r"(?<=\d)_(?=[A-Za-z])", name)
    return tuple(part for part in parts if snake_case(part))[-_DEEPEST:]


def snake_case(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[A-Za-z])(?=[A-Z][a-z])", "_", text).lower()).strip("_")


def without_op(path: Path) -> Path:
    """The path up to the last part that says more than which op it is."""
    while path and _is_op(path[-1]):
        path = path[:-1]
    return (*path[:-1], path[-1].removesuffix("_conv2d")) if path else ()


def _is_op(part: str) -> bool:
    word = re.sub(r"(_\d+)+$", "", part.lower()).replace("_", "")
    counted_by_hand = re.fullmatch(r"(conv|scale)_?\d+", part)
    return not counted_by_hand and (word in _OPS or word.rstrip("0123456789") in _OPS)


def identifiers(entries: Sequence[tuple[Path, str]], reserved: Collection[str]) -> list[str]:
    """A unique name for each path and kind: the shortest end of the path that tells it from the others."""
    paths = {path for path, _ in entries}
    ends = Counter(_joined(path[-1:]) for path in paths)
    stems = []
    for path, kind in entries:
        stem = _joined(path[-1 if ends[_joined(path[-1:])] == 1 else -2 :])
        stems.append(stem if stem[:1].isalpha() and stem not in reserved else f"{kind}_{stem}".rstrip("_"))
    counts, numbers = Counter(stems), Counter[str]()
    taken, names = {stem for stem in counts if counts[stem] == 1}, []
    for stem in stems:
        name = stem
        if counts[stem] > 1 or stem in reserved:
            while name == stem or name in taken:
                numbers[stem] += 1
                name = f"{stem}{'_' * stem[-1].isdigit()}{numbers[stem]}"
        taken.add(name)
        names.append(name)
    return names


def _joined(parts: Path) -> str:
    words = snake_case("_".join(parts)).split("_")
    while len(words) > 1 and len("_".join(words)) > _LONGEST:
        words.pop(0)
    return "_".join(words)[:_LONGEST]
