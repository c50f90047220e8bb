"""Running the emitters over a traced graph."""

import contextlib
import operator
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ...format.errors import MNNError, printable
from ...format.schema import Op, OpType
from ...support.internals import tree_leaves, tree_map
from .builder import LARGEST_FOLDED, Builder
from .emitters import spectrum
from .graph import NCHW
from .internals import OpOverload
from .opaque import WHOLE, Call
from .registry import EMITTERS, by_position
from .values import Place, Unsupported, Value, constant, is_fixed

_NUMBERS = torch.SymInt | torch.SymFloat | torch.SymBool | int | float
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n {3,}(.+))?')
_LIBRARIES = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[2]}{os.sep}",
    contextlib.__file__,
    "<",
)
_FEW_READERS = 2


class Walk:
    """Emits graphs of one traced module."""

    def __init__(self, calls: Sequence[Call], leaves: set[str]) -> None:
        self._calls, self._leaves = calls, leaves

    def run(self, g: Builder, module: fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """The results of the graph for these values."""
        values: dict[fx.Node, Any] = {}
        given, outer = iter(arguments), (g.job.place, getattr(g, "out", None))
        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = x = next(given)
                self._identify(g, x, node.meta.get("val"))
                if isinstance(x, Value) and x.const is not None and len(node.users) > _FEW_READERS:
                    g.job.reused.add(x.const.data_ptr())
            elif node.op == "get_attr":
                values[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                values[node] = self._call(g, node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
            readers = sum(map(_reads_elements, node.users))
            if readers > 1 and isinstance(values[node], Value):
                for part in values[node].parts or [values[node]]:
                    if part.source is not None:
                        part.source.shared = True
        g.job.place, g.out = outer
        return tree_leaves(fx.map_arg(module.graph.output_node().args[0], values.__getitem__))

    def _attribute(self, item: Any) -> Any:
        if isinstance(item, fx.GraphModule):
            return lambda g, *arguments: self.run(g, item, arguments)
        return constant(item) if isinstance(item, Tensor) else item

    def _call(self, g: Builder, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target, traced = node.target, node.meta.get("val")
        if target is operator.getitem:
            return args[0][args[1]]
        if traced is None or (isinstance(traced, _NUMBERS) and target not in EMITTERS):
            return g.sizes.of(traced)  # An assertion, or arithmetic on sizes.
        g.node, g.job.place = node, self._place(node)
        g.out = tree_map(lambda x: describe(g, x), traced)
        try:
            result = self._fold(g, node, args, kwargs)
            if result is None:
                result = self._emit(g, target, args, kwargs)
            self._identify(g, result, traced)
            if isinstance(traced, list | tuple):
                results = result if isinstance(result, list | tuple) else [result]
                results = [*results, *[None] * (len(traced) - len(results))]
                return [_conform(g, x, describe(g, like)) for x, like in zip(results, traced, strict=True)]
            return _conform(g, result, describe(g, traced))
        except MNNError:
            raise
        except Exception as error:  # A form that its emitter does not foresee is listed with the others.
            reason = error if isinstance(error, Unsupported) else f"in this form ({printable(repr(error))})"
            return _gap(g, f"{g.job.place.op} {reason}".strip(), (args, kwargs), traced)

    def _emit(self, g: Builder, target: Any, args: Any, kwargs: Any) -> Any:
        if target is WHOLE:
            call = self._calls[args[0]]
            g.job.place = g.job.place._replace(op=call.emitter.__name__.strip("_"))
            return call.emitter(g, *call.arguments(args[1], g.sizes.of))
        if isinstance(target, OpOverload):
            args, kwargs = by_position(target, args, kwargs), {}
            if any(isinstance(x, Value) and x.dtype.is_complex for x in tree_leaves((args, g.out))):
                return spectrum.emit(g, target, args)
        if (emitter := EMITTERS.get(target) or EMITTERS.get(str(target))) is None:
            raise Unsupported("")
        return emitter(g, *args, **kwargs)

    def _fold(self, g: Builder, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """The result of an op that has no elements, or that reads only constants."""
        target = node.target
        results = [x for x in tree_leaves(g.out) if isinstance(x, Value)]
        if (
            results
            and all(is_fixed(*x.shape) and x.numel == 0 for x in results)
            and None not in tree_leaves(g.out)
        ):
            return tree_map(lambda x: constant(torch.empty(x.shape, dtype=x.dtype)), g.out)
        if not isinstance(target, OpOverload) or target is WHOLE or _is_random(target):
            return None
        given = tree_leaves((args, kwargs))
        values = [x for x in given if isinstance(x, Value)]
        if any(isinstance(x, sympy.Basic) for x in given) or any(x.const is None for x in values):
            return None
        size = sum(x.numel for x in results if is_fixed(x.numel))
        grows = size > max(LARGEST_FOLDED, 2 * sum(x.numel for x in values))
        # A product may be a layer's weight, and an expansion costs nothing.
        if grows and target in EMITTERS and EMITTERS[target].__name__ not in ("matmul", "expand", "full"):
            return None
        args, kwargs = tree_map(lambda x: x.const if isinstance(x, Value) else x, (args, kwargs))
        if "empty" in target.name():
            return constant(target(*args, **kwargs).zero_())
        return tree_map(lambda x: constant(x) if isinstance(x, Tensor) else x, target(*args, **kwargs))

    def _identify(self, g: Builder, result: Any, traced: Any) -> None:
        """Match the symbols that torch made for sizes that depend on data with what the emitter knows."""
        for x, like in zip(tree_leaves(result), tree_leaves(traced), strict=False):
            if isinstance(x, Value) and isinstance(like, Tensor):
                for size, ours in zip(like.shape, x.shape, strict=False):
                    g.sizes.identify(g.sizes.of(size), ours)
            elif isinstance(like, _NUMBERS) and not isinstance(x, Value | None):
                size = g.sizes.of(like)
                if isinstance(size, sympy.Eq):  # A boolean is traced as an integer that equals 1.
                    size = size.lhs
                g.sizes.identify(size, int(x) if isinstance(x, bool) else x)

    def _place(self, node: fx.Node) -> Place:
        stack = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        layer = re.sub(r"^module\.?", "", stack[-1]) if stack else ""
        source = users_line(_FRAME.findall(node.meta.get("stack_trace") or ""))
        op = getattr(node.target, "__name__", "").partition(".")[0]
        return Place(layer, op, layer in self._leaves, source)


def users_line(frames: Sequence[tuple[str, Any, Any]]) -> str:
    """The innermost of these files, line numbers and texts that is neither torch's nor ours."""
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    return printable("{}:{}: {}".format(*own[-1]).rstrip(": "), 400) if own else ""


def describe(g: Builder, traced: Any) -> Any:
    """A value with only the shape and type of a traced tensor, or the expression of a traced number."""
    if isinstance(traced, Tensor):
        return Value(tuple(map(g.sizes.of, traced.shape)), traced.dtype)
    return g.sizes.of(traced)


def _reads_elements(node: fx.Node) -> bool:
    return node.op == "output" or not isinstance(node.meta.get("val"), _NUMBERS | None)


def _is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()


def _conform(g: Builder, x: Any, like: Any) -> Any:
    """An emitter's result with the shape and the type that torch expects."""
    if not isinstance(like, Value):
        return like
    if x is None:
        return _gap(g, f"a further result of {g.job.place.op}", (), like)
    if like.dtype.is_complex:
        return x
    if is_fixed(x.numel, like.numel) and x.numel != like.numel:
        raise AssertionError(f"{g.job.place.op} was written with the shape {x.shape}, not {like.shape}")
    if x.const is None or is_fixed(*like.shape):
        x = g.reshape(x, like.shape)
    return g.cast(x, like.dtype)


def _gap(g: Builder, what: str, operands: Any, traced: Any) -> Any:
    """Stand-ins for the results of an op that cannot be written. That is an error if an output needs one."""
    wires = [x.source for x in tree_leaves(operands) if isinstance(x, Value) and x.source is not None]

    def stand_in(like: Any) -> Any:
        like = like if isinstance(like, Value) else describe(g, like)
        shape, dtype = (like.shape, like.dtype) if isinstance(like, Value) else ((1,), torch.int32)
        stored = torch.float32 if dtype.is_floating_point else torch.int32
        step = g.step(Op(type=OpType.Extra), wires, [(shape, stored, NCHW)])
        step.note = Unsupported(what)
        x = replace(Value(shape, dtype), source=step.outputs[0])
        g.sizes.learn(x)
        return x if isinstance(like, Value) else like

    return tree_map(stand_in, traced)
