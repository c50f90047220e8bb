"""Inference on the CPU with the native engine's kernels, wherever one fits a node of the graph.

A step of one token for each sequence is recorded with its buffers. Later steps replay it, and the kernels
between two torch ops run as one call from Python.
"""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from ..engines.native.code import calls
from ..engines.native.code.compiler import usable_threads
from ..graph.program import Program
from .cache import Step
from .matrices import runs_natively
from .planners import planner_for
from .recording import Recording
from .snapshots import Snapshot, is_watched
from .walking import last_uses, target_of

_MOST_RECORDED = 64
"""Sequences. A recording keeps every layer's activations."""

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


class _Engine:
    def __init__(self, program: Program) -> None:
        self.snapshot, self.lock = Snapshot(program), threading.Lock()
        self.recording: Recording | None = None
        nodes = list(program.graph.nodes)
        place: dict[fx.Node, Any] = {node: _Place(i) for i, node in enumerate(nodes)}
        self.steps = []
        for node, dead in zip(nodes, last_uses(nodes), strict=True):
            target = target_of(program, node)
            args, kwargs = fx.map_arg((node.args, node.kwargs), place.__getitem__)
            self.steps.append(
                (target, planner_for(target), args, dict(kwargs), [place[x].index for x in dead])
            )

    def run(self, step: Step, inputs: Sequence[Tensor]) -> Any:
        threads = usable_threads()
        repeats = step.caching and step.keep is None and max(step.lengths) == 1
        if not repeats or len(step.lengths) > _MOST_RECORDED or not self.lock.acquire(blocking=False):
            return self._walk(step, inputs, threads, None)
        try:
            old = self.recording
            shapes = [x.shape for x in inputs]
            if old and old.threads == threads and [x.shape for x in old.inputs] == shapes:
                return old.replay(step, inputs) if old.is_valid else self._walk(step, inputs, threads, None)
            with torch.inference_mode(False), torch.no_grad():
                new = Recording(
                    replace(step), [x.clone(memory_format=torch.contiguous_format) for x in inputs], threads
                )
                new.finish(self._walk(new.step, new.inputs, threads, new))
            self.recording = new
            return [y.clone() for y in new.results]
        finally:
            self.lock.release()

    def _walk(self, step: Step, inputs: Sequence[Tensor], threads: int, recording: Recording | None) -> Any:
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
                    recording.add_calls(target, made)
            else:
                result = target(*args, **kwargs)
                if recording:
                    result = recording.add_op(target, args, kwargs, result)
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
