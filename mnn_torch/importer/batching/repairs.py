"""Making the constants that assume one sample follow the batch, so that it runs as one call."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ...graph import samples
from ...ops import movement
from .. import probe
from .steps import COUNT, Step

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class _PerSample:
    """A size or a constant that is to be multiplied by the number of samples."""

    item: Any


class Repairs:
    """New arguments for calls. They take effect in a trace at once, and in the graph on :meth:`apply`."""

    def __init__(self) -> None:
        self._arguments: dict[fx.Node, Arguments] = {}

    def __bool__(self) -> bool:
        return bool(self._arguments)

    def along(self, trace: Iterable[Step]) -> Iterator[Step]:
        """The steps of a trace, each repaired if it needs that and there is a simple way."""
        for step in trace:
            repair = _REPAIRS.get(step.callee)
            if repair and (arguments := repair(step)):
                self._arguments[step.node] = arguments
                step.args = _multiply(arguments, _in_the_trace)
            yield step

    def apply(self, counted: fx.Node) -> None:
        """Write the repairs into the graph whose input ``counted`` gives the number of samples."""
        graph = counted.graph

        def add(op: str, target: Any, args: Arguments, run: probe.Probe, example: Any) -> fx.Node:
            node = graph.create_node(op, target, args, name="v_samples_")
            node.meta.update(probe=run, example=example)
            return node

        def times_count(x: Any) -> fx.Node:
            if isinstance(x, fx.Node):
                return add("call_function", samples.repeat, (x, count), samples.repeat, x.meta["example"])
            return count if x == 1 else add("call_function", operator.mul, (count, x), operator.mul, x)

        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            count = add("call_method", "size", (counted, 0), Tensor.size, 1)
        for node, arguments in self._arguments.items():
            with graph.inserting_before(node):
                node.args = _multiply(arguments, times_count)


def _multiply(arguments: Arguments, times_count: Callable[[Any], Any]) -> Arguments:
    return fx.node.map_aggregate(arguments, lambda x: times_count(x.item) if isinstance(x, _PerSample) else x)


def _in_the_trace(x: Any) -> Any:
    return x * COUNT if isinstance(x, int) else samples.repeat(x.meta["example"], COUNT)


def _has_constant_settings(step: Step) -> bool:
    """Whether the first argument holds the samples, joined, and nothing else depends on them."""
    first = step.args[0]
    varying = [x for x in step.node.all_input_nodes if step.tensors.varies(x)]
    return step.tensors.is_joined(first) and varying == [first]


def _keeps_rows(step: Step) -> bool:
    return step.node.meta["example"].shape[:1] == step.args[0].meta["example"].shape[:1]


def _concatenation(step: Step) -> Arguments | None:
    """A constant such as a class token is repeated for each sample."""
    parts, axis = step.args
    fixed = [x for x in parts if not step.tensors.varies(x)]
    if not fixed or not isinstance(axis, int) or axis % step.node.meta["example"].ndim == 0:
        return None
    if not all(step.tensors.is_joined(x) for x in parts if x not in fixed):
        return None
    return [_PerSample(x) if x in fixed else x for x in parts], axis


def _reshape(step: Step) -> Arguments | None:
    x, shape = step.args
    if _has_constant_settings(step) and shape and isinstance(shape[0], int) and shape[0] > 0:
        return x, [_PerSample(shape[0]), *shape[1:]]
    return None


def _slice(step: Step) -> Arguments | None:
    """``x[:1]`` becomes ``x[:]``."""
    x, key = step.args
    if not (isinstance(key, tuple) and key and _has_constant_settings(step) and _keeps_rows(step)):
        return None
    rows = key[0]
    if isinstance(rows, slice) and rows.stop is not None and rows.start in (0, None) and rows.step == 1:
        return x, (slice(None, None, 1), *key[1:])
    return None


def _box(step: Step) -> Arguments | None:
    x, begin, size = step.args
    if _has_constant_settings(step) and _keeps_rows(step) and size and size[0] != -1:
        return x, begin, [-1, *size[1:]]
    return None


_REPAIRS: dict[Any, Callable[[Step], Arguments | None]] = {
    torch.cat: _concatenation,
    torch.reshape: _reshape,
    operator.getitem: _slice,
    movement.crop_box: _box,
}
