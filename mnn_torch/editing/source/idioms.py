"""How a person would write each call of the graph in plain torch. A call with no idiom stays a call."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch

from ...graph import samples
from ...ops import convolution, elementwise, layout, matrices, movement, padding, ranking, reduction
from ...support import sizes
from .text import Code, Imports

Form = tuple[Any, ...] | None
"""A format string and the values that fill it, or None where the idiom does not apply."""

_RELATIONS = ("<", "<=", "==", "!=", ">=", ">")
_FULL = slice(None)

_PLAIN: dict[Any, str] = {
    **dict.fromkeys((torch.add, operator.add), "{0} + {1}"),
    **dict.fromkeys((torch.sub, operator.sub), "{0} - {1}"),
    **dict.fromkeys((torch.mul, operator.mul), "{0} * {1}"),
    **dict.fromkeys((torch.div, operator.truediv), "{0} / {1}"),
    **dict.fromkeys((torch.remainder, operator.mod), "{0} % {1}"),
    **dict.fromkeys((elementwise.floor_divide, operator.floordiv), "{0} // {1}"),
    **dict.fromkeys((torch.neg, operator.neg), "-{0}"),
    operator.abs: "abs({0})",
    torch.square: "{0}.square()",
    torch.pow: "{0} ** {1}",
    torch.softmax: "{0}.softmax(dim={1})",
    torch.cat: "torch.cat({0}, dim={1})",
    torch.stack: "torch.stack({0}, dim={1})",
    convolution.as_pixels: "{0}[..., None, None]",
    elementwise.divide_toward_zero: "torch.div({0}, {1}, rounding_mode='trunc')",
    elementwise.exp: "{0}.clamp(-87, 87).exp()",
    elementwise.mul_silu: "{0} * F.silu({1})",
    elementwise.select: "torch.where({0} != 0, {1}, {2})",
    elementwise.softplus: "F.softplus({0})",
    elementwise.squared_difference: "({0} - {1}).square()",
    elementwise.to_bool: "({0} != 0).int()",
    movement.expand: "{0}.expand(torch.broadcast_shapes({0}.shape, {1}))",
    movement.fill: "{0}.flatten()[0].expand({1})",
    samples.repeat: "{0}.expand({1}, *{0}.shape).flatten(0, 1)",
    sizes.contiguous: "{0}.contiguous()",
    sizes.is_nonzero: "int({0} != 0)",
    sizes.maximum: "max({0}, {1})",
    sizes.minimum: "min({0}, {1})",
    sizes.own_copy: "{0}.clone()",
    sizes.select: "{1} if {0} else {2}",
}


def spelled(imports: Imports, function: Any, args: Any, kwargs: Any) -> str:
    """The expression for a call whose arguments are :class:`Code` and plain values."""
    form: Form = None
    if function in _PLAIN and not kwargs and _fills(_PLAIN[function], args):
        form = _PLAIN[function], *args
    elif function in _IDIOMS and _takes(_IDIOMS[function], args, kwargs):
        form = _IDIOMS[function](*args, **kwargs)
    if form is None:
        return imports.call(function, args, kwargs)
    return str(form[0].format(*(imports.literal(item, True) for item in form[1:])))


def _fills(template: str, args: Any) -> bool:
    return f"{{{len(args) - 1}}}" in template and f"{{{len(args)}}}" not in template


def _takes(idiom: Callable[..., Form], args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(idiom).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _method(name: str) -> Callable[..., Form]:
    def idiom(x: Code, dims: Any) -> Form:
        spread = dims if isinstance(dims, list | tuple) and dims else [dims]
        return f"{{}}.{name}({', '.join(['{}'] * len(spread))})", x, *spread

    return idiom


def _index(x: Code, key: Any) -> Form:
    items = list(key) if isinstance(key, tuple) else [key]
    if len(items) > 2 and len(items) == len(x.shape or ()) and all(item == _FULL for item in items[:-1]):
        items[:-1] = [...] if items[-1] is not None else items[:-1]
    while items and items[-1] == _FULL and ... not in items:
        items.pop()
    parts, values = [], []
    for item in items:
        given = [item.start, item.stop, *[item.step] * (item.step is not None)] if type(item) is slice else []
        parts.append(":".join("" if end is None else "{}" for end in given) or "{}")
        values += [end for end in given if end is not None] if given else [item]
    return "{}" + (f"[{', '.join(parts)}]" if parts else ""), x, *values


def _reduce(x: Code, operation: str, axes: Any = None, keep: bool = False) -> Form:
    name = {"sum": "sum", "mean": "mean", "maximum": "amax", "minimum": "amin"}.get(operation)
    if not name or not x.note or x.note.dtype != torch.float32:
        return None
    if axes is None or not len(axes):
        return (f"{{}}.{name}()", x) if axes is None and not keep else None
    return f"{{}}.{name}(dim={{}}{', keepdim=True' * keep})", x, axes[0] if len(axes) == 1 else tuple(axes)


def _pad(x: Code, pads: Any, mode: str = "constant", value: Any = 0) -> Form:
    if mode != "constant" or isinstance(value, Code):
        return None
    pairs = list(zip(pads[::2], pads[1::2], strict=True))
    while len(pairs) > 1 and pairs[0] == (0, 0):
        pairs.pop(0)
    amounts = tuple(amount for pair in reversed(pairs) for amount in pair)
    return "F.pad({}, {}" + ", value={}" * (value != 0) + ")", x, amounts, value


def _matmul(
    a: Code, b: Code, bias: Any = None, *, transpose_a: bool = False, transpose_b: bool = False
) -> Form:
    if any(flip and len(x.shape or ()) < 2 for x, flip in ((a, transpose_a), (b, transpose_b))):
        return None
    return f"{{}}{'.mT' * transpose_a} @ {{}}{'.mT' * transpose_b}" + " + {}" * (bias is not None), a, b, bias


def _length(x: Code, axis: Any) -> int:
    """At the example sizes, or -1. An idiom that relies on it raises at sizes that it does not suit."""
    return x.shape[axis] if x.shape and isinstance(axis, int) and -len(x.shape) <= axis < len(x.shape) else -1


def _split(x: Code, lengths: Any, axis: int, count: int) -> Form:
    exact = all(isinstance(n, int) and n > 0 for n in lengths) and sum(lengths) == _length(x, axis)
    return ("{}.split({}, dim={})", x, lengths, axis) if exact and count == len(lengths) else None


def _split_evenly(x: Code, parts: int, axis: int, count: int) -> Form:
    exact = parts == count and _length(x, axis) > 0 and _length(x, axis) % parts == 0
    return ("{0}.split({0}.size({1}) // {2}, dim={1})", x, axis, parts) if exact else None


def _convert(x: Code, source: str, dest: str) -> Form:
    if len(x.shape or ()) < 3 or (source == "NHWC") == (dest == "NHWC"):
        return None
    return "{}.movedim(1, -1)" if dest == "NHWC" else "{}.movedim(-1, 1)", x


def _one_axis(name: str) -> Callable[..., Form]:
    return lambda x, axes: (f"{{}}.{name}({{}})", x, axes[0]) if len(axes) == 1 else None


def _relation(template: str) -> Callable[..., Form]:
    def idiom(a: Any, b: Any, relation: str) -> Form:
        if not isinstance(a, Code):  # The constant goes last.
            a, b, relation = b, a, relation.translate(str.maketrans("<>", "><"))
        return (template.replace("?", relation), a, b) if relation in _RELATIONS else None

    return idiom


_IDIOMS: dict[Any, Callable[..., Form]] = {
    operator.getitem: _index,
    torch.permute: _method("permute"),
    torch.reshape: _method("reshape"),
    torch.tile: _method("tile"),
    elementwise.compare: _relation("({} ? {}).int()"),
    elementwise.to_float: lambda x, like: ("{}.to({}.dtype)", x, like),
    elementwise.to_integer: lambda x, dtype: ("{}.int()", x) if dtype == torch.int32 else None,
    layout.convert_tensor: _convert,
    matrices.matmul: _matmul,
    movement.flatten_to_matrix: lambda x, axis: (
        ("{}.flatten(1)", x) if axis == 1 < len(x.shape or ()) else None
    ),
    movement.split: _split,
    movement.split_evenly: _split_evenly,
    movement.squeeze: _method("squeeze"),
    movement.unpack: lambda x, axis, count: ("{}.unbind({})", x, axis) if _length(x, axis) == count else None,
    movement.unsqueeze: _one_axis("unsqueeze"),
    padding.pad: _pad,
    ranking.arg_extreme: lambda x, axis, largest: (
        f"{{}}.arg{'max' if largest else 'min'}({{}}).int()",
        x,
        axis,
    ),
    reduction.reduce: _reduce,
    sizes.compare: _relation("int({} ? {})"),
}
