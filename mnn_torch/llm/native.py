"""Inference on the CPU with the native engine's kernels, wherever one fits a node of the graph.

A step of one token for each sequence is recorded with its buffers. Later steps replay it, and the kernels
between two torch ops run as one call from Python.
"""

import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..engines.native.code import calls
from ..engines.native.code.calls import Call
from ..engines.native.kernels import decoder
from ..graph.program import Program
from ..ops.attention import rope
from ..ops.elementwise import mul_silu
from ..support.internals import tree_leaves, tree_map
from .cache import Step
from .layers import PackedLinear
from .matrices import runs_natively
from .mixing import CachedAttention
from .snapshots import Snapshot, is_watched
from .walking import last_uses, target_of

_ELEMENTWISE: dict[Any, str] = {
    **dict.fromkeys((torch.add, operator.add), "add"),
    **dict.fromkeys((torch.mul, operator.mul), "mul"),
    mul_silu: "mul_silu",
    F.silu: "silu",
}
_MOST_RECORDED = 64
"""Sequences. A recording keeps every layer's activations."""
_LONGEST_PROMPT = 1024
"""Past this, torch's blocked attention makes better use of the caches."""

_ENGINES: WeakKeyDictionary[Program, "_Engine"] = WeakKeyDictionary()


def run(program: Program, step: Step, inputs: Sequence[Tensor], x: Tensor) -> Any:
    """``program(step, *inputs)``, where ``x`` holds the embeddings."""
    if torch.is_grad_enabled() or not runs_natively(x) or is_watched(program):
        if not x.is_cpu:
            _ENGINES.pop(program, None)  # It would keep the old weights alive.
        return program(step, *inputs)
    engine = _ENGINES.get(program)
    if engine is None or not engine.snapshot.is_current(program):
        engine = _ENGINES[program] = _Engine(program)
    return engine.run(step, inputs)


class _Recording:
    def __init__(self, step: Step, inputs: Sequence[Tensor], threads: int) -> None:
        self.step, self.inputs, self.threads = step, inputs, threads
        self.calls: list[Call] = []
        self.cached: list[tuple[int, int, int, Tensor]] = []
        """For each attention and sequence: its first call, the sequence, the slot, and a key."""
        self.interludes: list[tuple[int, Callable[[], None]]] = []
        """The torch ops, each with the number of calls before it."""
        self.results: Any = None
        self.is_valid = True

    def finish(self, results: Any) -> None:
        self.results, self.table = results, calls.table_of(self.calls)
        self.rows = np.array([row for row, *_ in self.cached], int)
        self.forget()

    def forget(self) -> None:
        """Let go of the conversation."""
        self.step.memories, self.step.states, self.step.shared = [], [], {}

    def replay(self, step: Step, inputs: Sequence[Tensor]) -> Any:
        vars(self.step).update(vars(step))
        for own, x in zip(self.inputs, inputs, strict=True):
            own.copy_(x)
        if self.cached:
            pasts = []
            for _, sequence, slot, key in self.cached:
                memory = step.memories[sequence]
                keys, values = memory.reserve(slot, key, key)
                pasts.append((keys.data_ptr(), values.data_ptr(), len(memory.columns)))
            self.table[self.rows, decoder.CACHE_SLOTS] = self.table[self.rows + 1, decoder.CACHE_SLOTS] = (
                pasts
            )
        done = 0
        for count, interlude in self.interludes:
            if count > done:
                calls.run(self.table[done:count], self.threads)
                done = count
            interlude()
        calls.run(self.table[done:], self.threads)
        self.forget()
        return [y.clone() for y in self.results]


class _Engine:
    def __init__(self, program: Program) -> None:
        self.snapshot, self.lock = Snapshot(program), threading.Lock()
        self.recording: _Recording | None = None
        nodes = list(program.graph.nodes)
        place: dict[fx.Node, Any] = {node: _Place(i) for i, node in enumerate(nodes)}
        self.steps = []
        for node, dead in zip(nodes, last_uses(nodes), strict=True):
            target = target_of(program, node)
            args, kwargs = fx.map_arg((node.args, node.kwargs), place.__getitem__)
            self.steps.append((target, _planner(target), args, dict(kwargs), [place[x].index for x in dead]))

    def run(self, step: Step, inputs: Sequence[Tensor]) -> Any:
        threads = torch.get_num_threads()
        repeats = step.caching and step.keep is None and max(step.lengths) == 1
        if not repeats or len(step.lengths) > _MOST_RECORDED or not self.lock.acquire(blocking=False):
            return self._walk(step, inputs, threads, None)
        try:
            old = self.recording
            shapes = [x.shape for x in inputs]
            if old and old.threads == threads and [x.shape for x in old.inputs] == shapes:
                return old.replay(step, inputs) if old.is_valid else self._walk(step, inputs, threads, None)
            with torch.inference_mode(False), torch.no_grad():
                new = _Recording(
                    replace(step), [x.clone(memory_format=torch.contiguous_format) for x in inputs], threads
                )
                new.finish(self._walk(new.step, new.inputs, threads, new))
            self.recording = new
            return [y.clone() for y in new.results]
        finally:
            self.lock.release()

    def _walk(self, step: Step, inputs: Sequence[Tensor], threads: int, recording: _Recording | None) -> Any:
        values: list[Any] = [step, *inputs]
        for target, planner, args, kwargs, dead in self.steps[len(values) :]:
            args, kwargs = (
                _filled(args, values),
                kwargs and {key: _filled(x, values) for key, x in kwargs.items()},
            )
            planned = planner(threads, *args) if planner and not kwargs else None
            if planned:
                *made, result = planned
                calls.run(calls.table_of(made), threads)
                if recording:
                    _record_calls(recording, target, made)
            else:
                result = target(*args, **kwargs)
                if recording:
                    result = _record_op(recording, target, args, kwargs, result)
            values.append(result)
            for index in dead:
                values[index] = None
        return values[-1]


class _Place:
    def __init__(self, index: int) -> None:
        self.index = index


def _filled(x: Any, values: list[Any]) -> Any:
    if type(x) is _Place:
        return values[x.index]
    if isinstance(x, tuple):
        return tuple([_filled(item, values) for item in x])
    if isinstance(x, list):
        return [_filled(item, values) for item in x]
    return slice(*_filled((x.start, x.stop, x.step), values)) if isinstance(x, slice) else x


def _record_calls(recording: _Recording, target: Any, made: list[Call]) -> None:
    if isinstance(target, CachedAttention):
        for sequence, append in enumerate(made[::2]):
            key: Any = append.arguments[3]
            recording.cached.append((len(recording.calls) + 2 * sequence, sequence, target.slot, key))
        made = [call._replace(arguments=[0, 0, 0, *call.arguments[3:]]) for call in made]
    recording.calls += made


def _record_op(recording: _Recording, target: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Note a torch op unless its result follows by itself: a view, a size or a stored tensor."""
    sources = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
    tensors = [y for y in tree_leaves(result) if isinstance(y, Tensor)]
    if isinstance(target, nn.Module):
        result = tree_map(lambda y: y.clone() if isinstance(y, Tensor) else y, result)
    elif not tensors:
        recording.is_valid &= not sources or target is Tensor.size
        return result
    elif isinstance(target, partial) or all(y.untyped_storage().data_ptr() in sources for y in tensors):
        return result
    recording.interludes.append((len(recording.calls), partial(_repeat, target, args, kwargs, result)))
    return result


def _repeat(target: Any, args: Any, kwargs: Any, out: Any) -> None:
    result = target(*args, **kwargs)
    for old, new in [(out, result)] if isinstance(out, Tensor) else zip(out, result, strict=True):
        old.copy_(new)


def _planner(target: Any) -> Callable[..., Any] | None:
    """A function of the thread count and the node's arguments that gives calls and their result, or None."""
    if isinstance(target, nn.Module):
        kinds: dict[type, Any] = {PackedLinear: _linear, nn.RMSNorm: _norm, CachedAttention: _attention}
        return (
            partial(kinds[type(target)], target) if type(target) in kinds and not is_watched(target) else None
        )
    if name := _ELEMENTWISE.get(target):
        return lambda threads, *x: (
            decoder.elementwise(name, x[0], x[-1]) if len(x) == 1 + (name != "silu") else None
        )
    return _rope if target is rope else None


def _linear(layer: PackedLinear, threads: int, x: Tensor) -> Any:
    return layer.matrix and layer.matrix.plan(x, layer.bias, threads)


def _norm(layer: nn.RMSNorm, threads: int, x: Tensor) -> Any:
    return None if layer.eps is None else decoder.rms_norm(x, layer.weight, float(layer.eps))


def _rope(
    threads: int, x: Tensor, cos: Tensor, sin: Tensor, heads: int, size: int, rotated: int, norm: Any
) -> Any:
    gain, bias, epsilon, rms = norm or (None, None, 0.0, True)
    return decoder.rope(x, cos, sin, heads, size, rotated, gain, float(epsilon), bias) if rms else None


def _attention(layer: CachedAttention, threads: int, step: Step, *inputs: Any) -> Any:
    query, key, value, mask, sinks = inputs
    special = mask is not None or sinks is not None or layer.is_shared or layer.source != layer.slot
    if special or max(step.lengths) > _LONGEST_PROMPT or not decoder.can_attend(query, key, value):
        return None
    out, made = calls.empty(query.shape[1], query.shape[2] * query.shape[3]), []
    scale = float(layer.scale or query.shape[3] ** -0.5)
    pieces = (x.split(step.lengths) for x in (query[0], key[0], value[0], out))
    for memory, q, k, v, y in zip(step.memories, *pieces, strict=True):
        past = len(memory.columns)
        if step.caching:
            made.append(decoder.append(*memory.reserve(layer.slot, k, v), past, k, v))
            k, v = memory.buffers[layer.slot]
        made.append(decoder.attend(k, v, past, q, y, layer.window, scale))
    return *made, out
