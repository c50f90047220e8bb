"""The interface that lowerings build on. It infers, folds and converts values once for all of them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..ops.layout import Layout, convert_tensor
from ..support import sizes
from . import folding, limits, probe
from .probe import Probe, ProbeError
from .values import Scalar, Stored, Sym, Value, operands, substitute
from .writer import Context, GraphWriter

Function = Callable[..., Any]


class Builder(GraphWriter):
    """Turns calls on :class:`Value` objects into graph nodes, constants or arithmetic on sizes.

    A result has the layout of the call's first tensor; use :meth:`Value.tagged` to say otherwise.
    The calling methods take two keywords of their own. ``probe`` replaces the run on ``meta`` that finds
    the result's shape. ``rank`` is the result's rank, for when sizes depend on data and the probe fails.
    """

    def __init__(self, context: Context, graph_name: str = "") -> None:
        super().__init__(context, graph_name)
        self._symbols: dict[tuple[Any, ...], Sym] = {}
        self._unlearned: dict[Value, tuple[int, str]] = {}

    def constant(self, data: Any, layout: Layout = "NCHW") -> Value:
        """A tensor that is never learned, from a tensor, an array or Python numbers."""
        if not isinstance(data, Tensor):
            data = torch.from_numpy(np.array(data, order="C"))
            data = data.to(
                {torch.float64: torch.float32, torch.int64: torch.int32}.get(data.dtype, data.dtype)
            )
        return Value(probe.meta_like(data), layout, const=data)

    def stored_constant(self, data: np.ndarray, layout: Layout) -> Value:
        """The current op's ``Blob`` as a constant that :meth:`as_weight` can still make a parameter."""
        x = self.constant(data, layout)
        if x.dtype.is_floating_point:
            self._unlearned[x] = (self.op_index, self.name)
        return x

    def as_weight(self, x: Value) -> Value:
        """``x``, as a parameter if it is a stored float constant. For operands whose role is a weight."""
        if x not in self._unlearned or x.const is None:
            return x
        current = self.op_index, self.name
        self.op_index, self.name = self._unlearned[x]
        weight = self.parameter(Stored("", x.const.numpy())).tagged(x.layout)
        self.op_index, self.name = current
        return weight

    def random_weights(self, shape: Sequence[int], low: float, high: float) -> np.ndarray:
        """Uniform stand-ins for weights that the file lacks, if the user asked for them."""
        if self.context.random_weights is None:
            raise ValueError('the file has no weights; missing_weights="random" builds its architecture')
        if math.prod(shape) > limits.MAX_RANDOM_WEIGHTS - self.context.drawn:
            raise ValueError(f"its missing weights are past the limit of {limits.MAX_RANDOM_WEIGHTS:,}")
        self.context.drawn += math.prod(shape)
        return self.context.random_weights.random(shape, np.float32) * (high - low) + low

    def call(self, function: Function, /, *args: Any, **kwargs: Any) -> Value:
        """Call a pure function that returns a tensor. With constant arguments it runs now."""
        return self._apply(function, args, **kwargs)

    def call_many(self, function: Function, /, *args: Any, **kwargs: Any) -> tuple[Value, ...]:
        """The same for a function that returns a fixed number of tensors."""
        return self._apply(function, args, many=True, **kwargs)

    def call_dynamic(self, function: Function, /, *args: Any, like: Any, **kwargs: Any) -> Any:
        """Call a function whose result's sizes depend on data. ``like`` has a ``meta`` tensor per result."""
        many = not isinstance(like, Tensor)
        return self._apply(function, args, probe=lambda *_, **__: like, exact=False, many=many, **kwargs)

    def layer(
        self, module: nn.Module, /, *args: Any, weights: dict[str, Stored] | None = None, **kw: Any
    ) -> Any:
        """Call a module, which is named after the op and never folded.

        Build it on ``meta`` if it has parameters: ``weights`` replaces them by name.
        """
        name = self.add_layer(module, weights or {})
        return self.call_layer(name, *args, **{"probe": probe.of_module(module)} | kw)

    def call_layer(self, name: str, /, *args: Any, probe: Probe, **kwargs: Any) -> Any:
        """Call a module by the name that :meth:`add_layer` gave it."""
        return self._apply(name, args, probe=probe, **kwargs)

    def map(
        self, function: Function, /, *args: Any, on_scalars: Function | None = None, **kwargs: Any
    ) -> Value:
        """Call a broadcasting elementwise function. ``on_scalars`` is the same on Python numbers."""
        result = self.call(function, *args, probe=probe.pointwise(function), **kwargs)
        values = [x for x in args if isinstance(x, Value)]
        if on_scalars is None or not _is_size_arithmetic(values, result):
            return result
        arrays = [
            np.array(x.elements, object).reshape(x.meta.shape)
            if isinstance(x, Value)
            else np.array(x, object)
            for x in args
        ]
        rows = zip(*(array.flat for array in np.broadcast_arrays(*arrays)), strict=True)
        scalars = [self.scalar(on_scalars, *row) for row in rows]
        if result.dtype.is_floating_point:
            scalars = [self.scalar(sizes.float32, item) for item in scalars]
        return self._with_scalars(result, scalars, values)

    def move(self, function: Function, /, *args: Any, indices: Sequence[Value] = (), **kwargs: Any) -> Any:
        """Call a function that only copies elements or fills with zeros, so that sizes stay Python numbers.

        ``indices`` names the arguments that say where elements go; every other tensor is data.
        Pass ``many=True`` if the function returns several tensors.
        """
        result = self._apply(function, args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        given = operands((args, kwargs))
        data = [x for x in given if isinstance(x, Value) and not any(x is index for index in indices)]
        if (
            any(isinstance(x, Sym) for x in given)
            or any(index.const is None for index in indices)
            or not all(_is_size_arithmetic(data, item) for item in results)
        ):
            return result
        # Run the function on positions in a pool of numbers, and see where each one lands.
        pool: list[Scalar] = [0]

        def positions(x: Value) -> Tensor | None:
            if not any(x is item for item in data):
                return x.const
            pool.extend(x.elements)
            return torch.arange(len(pool) - x.meta.numel(), len(pool), device="cpu").view(x.meta.shape)

        own = {key: item for key, item in kwargs.items() if key not in ("probe", "rank", "many")}
        args, own = substitute((args, own), positions)
        moved = function(*args, **own)
        found = tuple(
            self._with_scalars(item, [pool[i] for i in landed.flatten().tolist()], data)
            for item, landed in zip(results, [moved] if isinstance(moved, Tensor) else moved, strict=True)
        )
        return found if isinstance(result, tuple) else found[0]

    def to_layout(self, x: Value, layout: Layout) -> Value:
        """``x`` with its channels where ``layout`` has them."""
        if (x.layout == "NHWC") != (layout == "NHWC") and x.rank > 2:
            x = self.move(convert_tensor, x, x.layout, layout)
        return x.tagged(layout)

    def with_guessed_rank(self, x: Value) -> Value:
        """``x``, marked as having a rank that other input sizes may change."""
        return x if x.is_static else replace(x, guard=self.guard_rank)

    def scalar(self, function: Function, /, *args: Any) -> Scalar:
        """Call a function of Python numbers: now if they are known, else when the model runs."""
        symbols = [x for x in args if isinstance(x, Sym)]
        if not symbols:
            return function(*args)
        if (same := _without_arithmetic(function, args)) is not None:
            return same
        key = (function, *((type(x), x) for x in args))
        if key not in self._symbols:
            exact = all(x.exact for x in symbols)
            run = function if exact else _lenient(function)
            try:
                example = run(*substitute(args, _example))
            except ArithmeticError as error:
                raise ProbeError(str(error)) from error
            self._symbols[key] = Sym(
                self.emit("call_function", function, args, {}, run, example), example, exact
            )
        return self._symbols[key]

    def sizes(self, x: Value) -> list[Scalar]:
        """The shape of ``x``."""
        if x.is_static:
            return list(x.meta.shape)
        for axis in range(x.rank):
            if (x.node, axis) not in self._symbols:
                size = x.meta.shape[axis]
                node = self.emit("call_method", "size", (x, axis), {}, Tensor.size, size)
                self._symbols[x.node, axis] = Sym(node, size, x.exact)
        return [self._symbols[x.node, axis] for axis in range(x.rank)]

    def numbers(self, x: Value) -> list[Scalar]:
        """The elements of a short tensor, flat. A tensor is read back only if they depend on data."""
        if x.is_static:
            self.freeze(x)
            return x.elements
        count = x.meta.numel()
        if count > limits.SHORT_ELEMENTS:
            raise ValueError(f"expected a short list of sizes or settings, got {count} elements")
        stand_ins = [1.0 if x.dtype.is_floating_point else 1] * count
        read = self.emit("call_function", sizes.to_numbers, (x, count), {}, lambda *_: stand_ins, stand_ins)
        return [Sym(self._item(read, i), item, exact=False) for i, item in enumerate(stand_ins)]

    def ints(self, x: Value) -> list[Scalar]:
        """:meth:`numbers`, for a tensor that must hold integers."""
        if x.dtype.is_floating_point:
            raise ValueError(f"expected integer sizes or axes, got {x.dtype}")
        return self.numbers(x)

    def from_ints(self, scalars: Sequence[Scalar], shape: Sequence[int] | None = None) -> Value:
        """An int32 tensor of these numbers, a vector by default."""
        shape = [len(scalars)] if shape is None else shape
        return self._with_scalars(Value(probe.meta(shape, torch.int32), "NCHW"), scalars, ())

    def _with_scalars(self, result: Value, scalars: Sequence[Scalar], sources: Sequence[Value]) -> Value:
        learned = frozenset().union(*(x.learned for x in sources))
        # Floats keep their node: where they are used as a tensor, float32 arithmetic on it is exact.
        node = result.node if result.dtype.is_floating_point or learned else None
        result = replace(result, node=node, learned=learned)
        if any(isinstance(item, Sym) for item in scalars):
            return replace(result, scalars=tuple(scalars))
        data = torch.tensor(scalars, device="cpu").to(result.dtype).view(result.meta.shape)
        return replace(result, const=data, node=node if learned else None)

    def _item(self, node: torch.fx.Node, index: int) -> torch.fx.Node:
        example = node.meta["example"][index]
        return self.emit("call_function", operator.getitem, (node, index), {}, operator.getitem, example)

    def _apply(
        self,
        target: Function | str,
        args: Sequence[Any],
        /,
        *,
        probe: Probe | None = None,
        rank: int | None = None,
        exact: bool = True,
        many: bool = False,
        **kwargs: Any,
    ) -> Any:
        given = operands((args, kwargs))
        values = [x for x in given if isinstance(x, Value)]
        run = probe or target
        assert callable(run)
        stand_ins = not all(x.exact for x in given)
        guessed = rank is None and any(x.guard for x in values)
        try:
            meta_args, meta_kwargs = substitute((args, kwargs), _example)
            example = run(*meta_args, **meta_kwargs)
        except Exception as error:
            if not stand_ins:
                raise ProbeError(str(error)) from error
            example, unsure = _guess(run, args, kwargs, values[0], rank)
            guessed |= unsure
            if many and isinstance(example, Tensor):
                example = (example,) * len(self.op.output_indexes)
            run = lambda *_, **__: example  # noqa: E731
        examples = [example] if isinstance(example, Tensor) else list(example)
        for item in examples:
            _check_size(item)

        constants = self._fold(target, args, kwargs, given, examples)
        learned = frozenset().union(*(x.learned for x in values)) if constants else frozenset()
        nodes: list[Any] = [None] * len(examples)
        if not constants or learned:
            kind = "call_module" if isinstance(target, str) else "call_function"
            node = self.emit(kind, target, args, kwargs, run, example)
            node.meta["dynamic"] = not exact
            nodes = (
                [node] if isinstance(example, Tensor) else [self._item(node, i) for i in range(len(examples))]
            )
        layout = values[0].layout if values else "NCHW"
        if constants:
            results = [
                replace(self.constant(data, layout), node=node, learned=learned)
                for data, node in zip(constants, nodes, strict=True)
            ]
        else:
            guard = self.guard_rank if guessed else None
            results = [
                Value(item, layout, node, exact=exact and not stand_ins, guard=guard)
                for item, node in zip(examples, nodes, strict=True)
            ]
        return results[0] if isinstance(example, Tensor) else tuple(results)

    def _fold(
        self, target: Function | str, args: Any, kwargs: Any, given: list[Any], examples: list[Tensor]
    ) -> list[Tensor] | None:
        if isinstance(target, str) or not all(isinstance(x, Value) and x.const is not None for x in given):
            return None
        size, read = sum(item.numel() for item in examples), sum(x.meta.numel() for x in given)
        if size > limits.MAX_CONSTANT_ELEMENTS + read:
            raise ValueError(
                f"a constant of {size:,} elements is past the limit of {limits.MAX_CONSTANT_ELEMENTS:,}"
            )
        work = folding.cost(self.op.type, read, size)
        if not folding.is_worthwhile(work, size, self.context.folded, any(x.learned for x in given)):
            return None
        self.context.folded += int(work)
        args, kwargs = substitute((args, kwargs), lambda x: x.const)
        result = target(*args, **kwargs)
        return [result] if isinstance(result, Tensor) else list(result)


def _example(x: Value | Sym) -> Any:
    return x.meta if isinstance(x, Value) else x.probe


def _without_arithmetic(function: Function, args: Sequence[Any]) -> Scalar | None:
    """The result of ``n + 0``, ``n * 1`` or ``n * 0`` for an integer symbol; converters write many."""
    if function in (operator.add, operator.mul):
        for known, symbol in (args, args[::-1]):
            if type(known) is int and type(_example(symbol) if isinstance(symbol, Sym) else None) is int:
                if known == (function is operator.mul):
                    return symbol
                if known == 0:
                    return 0
    return None


def _lenient(function: Function) -> Function:
    def run(*args: Any) -> Any:
        try:
            return function(*args)
        except (ArithmeticError, ValueError):
            return 1

    return run


def _guess(run: Probe, args: Any, kwargs: Any, first: Value, rank: int | None) -> tuple[Any, bool]:
    """A result for a call whose stand-in sizes do not fit, and whether its rank is unsure."""
    try:
        args, kwargs = substitute(
            (args, kwargs),
            lambda x: probe.meta([1] * x.meta.ndim, x.dtype) if isinstance(x, Value) else x.probe,
        )
        return run(*args, **kwargs), False
    except Exception:
        return probe.meta([1] * (first.meta.ndim if rank is None else rank), first.dtype), rank is None


def _is_size_arithmetic(values: Sequence[Value], result: Value) -> bool:
    short = all(x.meta.numel() <= limits.SHORT_ELEMENTS for x in (*values, result))
    return short and all(x.is_static for x in values) and any(x.scalars is not None for x in values)


def _check_size(x: Tensor) -> None:
    if x.ndim > limits.MAX_RANK:
        raise ValueError(f"a tensor of rank {x.ndim} is past the limit of {limits.MAX_RANK}")
    if x.numel() > limits.MAX_ELEMENTS:
        raise ProbeError(f"a tensor of {x.numel():,} elements is past the limit of {limits.MAX_ELEMENTS:,}")
