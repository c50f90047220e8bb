"""Python text: literals, references to functions and classes, and lines of a readable width."""

import ast
import dataclasses
import inspect
import itertools
import re
import sys
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import ops
from ...format.errors import MNNError, printable
from ...graph.annotations import Annotation
from ...ops import sizes

WIDTH = 88
INDENT = "    "

_HOMES = {"nn": nn, "torch": torch, "F": F, "ops": ops}
_LONG_TUPLE = re.compile(r"^( +(?:return )?)((?=[\w, *]{50})\w+(?:, [\w*]+)+)(?=$| = )")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


@dataclasses.dataclass(frozen=True)
class Code:
    """An expression, as opposed to a string, with what is known about its value."""

    text: str
    note: Annotation | None = None

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self.note.shape if self.note else None


class Imports:
    """The modules that the source refers to, under names that nothing else in it has."""

    def __init__(self, taken: set[str]) -> None:
        self.taken = taken
        self._aliases: dict[str, str] = {}

    def reference(self, target: Any) -> str:
        """The dotted name of a function or a class."""
        name = getattr(target, "__name__", "")
        for prefix, home in _HOMES.items():
            if getattr(home, name, None) is target:
                return f"{prefix}.{name}"
        path = sizes.__name__ if getattr(sizes, name, None) is target else getattr(target, "__module__", "")
        if path == "__main__" or getattr(sys.modules.get(path), name, None) is not target:
            raise MNNError(
                f"'{printable(name or repr(target))}' cannot be imported by name; define it in a module"
            )
        if path not in self._aliases:
            alias = path.rpartition(".")[2]
            while alias in self.taken:
                alias += "_ops"
            self.taken.add(self._aliases.setdefault(path, alias))
        return f"{self._aliases[path]}.{name}"

    def literal(self, value: Any, rounded: bool = False) -> str:
        """An expression for ``value``. With ``rounded``, a float32 gets only the digits that identify it."""

        def each(items: Any) -> str:
            return "".join(f"{self.literal(item, rounded)}, " for item in items)

        if isinstance(value, Code):
            return f"({value.text})"
        if isinstance(value, float):
            return f"({_float(value, rounded)})"
        if value is ...:
            return "..."
        if isinstance(value, int | str | torch.dtype | None):
            return f"({int(value) if isinstance(value, int) and not isinstance(value, bool) else value!r})"
        if isinstance(value, slice):
            return f"slice({each((value.start, value.stop, value.step))})"
        if isinstance(value, Tensor):
            dtype = "" if value.is_floating_point() else f", dtype={value.dtype}"
            return f"torch.tensor({self.literal(value.tolist(), True)}{dtype})"
        if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
            fields = value._asdict() if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
            declared = inspect.signature(type(value)).parameters
            given = {name: item for name, item in fields.items() if item != declared[name].default}
            return self.call(type(value), (), given)
        if isinstance(value, list | tuple):
            return f"[{each(value)}]" if isinstance(value, list) else f"({each(value)})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.literal(k)}: {self.literal(x)}" for k, x in value.items()) + "}"
        if callable(value) and hasattr(value, "__name__"):
            return self.reference(value)
        raise MNNError(f"a value of type {type(value).__name__} has no form in source")

    def call(self, target: Any, args: Any, kwargs: Any) -> str:
        """A call of a function or a class, or of the :class:`Code` of one."""
        name = target.text if isinstance(target, Code) else self.reference(target)
        # Int8 arithmetic depends on the last bit of its scales, also in double precision.
        rounded = "quantized" not in (getattr(target, "__module__", None) or "")
        if not all(key.isidentifier() for key in kwargs):
            raise MNNError(f"{name} is called with a keyword that is no identifier")
        named = [f"{key}={self.literal(item, rounded)}" for key, item in kwargs.items()]
        return f"{name}({', '.join([*(self.literal(item, rounded) for item in args), *named])})"

    def lines(self, body: str) -> list[str]:
        """The import statements that ``body`` needs."""
        used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
        stock = {
            "torch": "import torch",
            "F": "import torch.nn.functional as F",
            "nn": "from torch import nn",
        }
        others = ["from mnn_torch import ops"] * ("ops" in used)
        names: dict[str, list[str]] = {}
        for path, alias in sorted(self._aliases.items()):
            parent, _, name = path.rpartition(".")
            if alias in used:
                names.setdefault(parent, []).append(name if name == alias else f"{name} as {alias}")
        others[:0] = [f"import {name}" for name in names.pop("", [])]
        others += [f"from {parent} import {', '.join(names[parent])}" for parent in sorted(names)]
        # Linters disagree on which section our package belongs to.
        split = ["", "# isort: split"] if others else []
        return [*(line for name, line in stock.items() if name in used), *split, *others]


def tidy(code: str) -> str:
    """An expression or a simple statement without needless brackets, and with its strings in ASCII."""
    return ast.unparse(_Requote().visit(ast.parse(code)))


def wrapped(line: str) -> list[str]:
    """A tidy line, broken inside its brackets until it fits."""
    if len(line) > WIDTH and _STRING.fullmatch(item := line.strip().removesuffix(",")):
        return _in_pieces(item, line[: line.index('"')])
    if len(line) > WIDTH:
        line = _LONG_TUPLE.sub(r"\1(\2)", line)
    if len(line) <= WIDTH or line.lstrip().startswith(("#", '"""')) or not (span := _widest_brackets(line)):
        return [line]
    start, *commas, end = span
    indent = line[: len(line) - len(line.lstrip())]
    inner = [indent + INDENT + line[start + 1 : end]]
    is_call = line[start - 1].isalnum() or line[start - 1] in "_)]"
    if commas and (len(inner[0]) > WIDTH or not is_call):
        items = [line[i + 1 : j].strip() for i, j in itertools.pairwise(span)]
        inner = [f"{indent}{INDENT}{item}," for item in items if item]
    return [
        line[: start + 1],
        *(part for item in inner for part in wrapped(item)),
        *wrapped(indent + line[end:]),
    ]


def _in_pieces(string: str, indent: str) -> list[str]:
    """A long string literal, as an item of a list."""
    pieces = [""]
    for character in ast.literal_eval(string):
        if len(indent + INDENT + _quoted(pieces[-1] + character)) > WIDTH:
            pieces.append("")
        pieces[-1] += character
    return [f"{indent}(", *(indent + INDENT + _quoted(piece) for piece in pieces), f"{indent}),"]


def _quoted(text: str) -> str:
    return '"' + text.encode("unicode_escape").decode().replace('"', r"\"") + '"'


def _widest_brackets(line: str) -> list[int]:
    """Where the widest outer pair of brackets opens, has its own commas and closes."""
    spans: list[list[int]] = []
    depth = 0
    masked = _STRING.sub(lambda match: "s" * len(match[0]), line)
    for position, character in enumerate(masked):
        if character in "([{":
            depth += 1
            spans += [[position]] * (depth == 1)
        elif depth and character in ",)]}":
            if depth == 1:
                spans[-1].append(position)
            depth -= character != ","
    closed = [span for span in spans if masked[span[-1]] in ")]}" and span[-1] > span[0] + 1]
    return max(closed, key=lambda span: span[-1] - span[0], default=[])


def _float(value: float, rounded: bool) -> str:
    if not np.isfinite(value):
        return {"inf": "torch.inf", "-inf": "-torch.inf"}.get(str(value), "torch.nan")
    if rounded and abs(value) < 3e38 and float(np.float32(value)) == value:
        return repr(float(str(np.float32(value))))
    return repr(float(value))


class _Requote(ast.NodeTransformer):
    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return ast.Name(_quoted(node.value)) if isinstance(node.value, str) else node
