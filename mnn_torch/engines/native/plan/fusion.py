"""Removing the buffers that would be written only to be read back.

Three rules do all of it. An elementwise step moves into those that read it; an elementwise step becomes
the epilogue of those that write its operand; and a tensor that is copied into another is kept there instead.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable

from ..code.memory import Buffer
from ..code.target import Target
from ..kernels.elementwise import Map, Siblings
from ..kernels.step import Fusing, Step
from .expressions import Expr
from .views import View

_MOST_OPERATIONS = 200  # In one expression. Beyond that, registers run out and little is saved.


def fuse(steps: list[Step], outside: set[Buffer], target: Target) -> list[Step]:
    """Fewer steps that write the same to the buffers in ``outside``."""
    graph = _Graph(_needed(steps, outside), outside, target)
    count = None
    while count != len(graph.steps):
        count = len(graph.steps)
        for step in reversed(graph.maps()):
            graph.inline(step)
        for step in graph.maps():
            graph.absorb(step)
    graph.sort()
    for step in graph.maps():
        graph.alias(step)
    fused: list[Step] = []
    for kept in graph.steps:
        if fused and isinstance(last := fused[-1], Siblings) and isinstance(kept, Map) and last.takes(kept):
            last.maps.append(kept)
        else:
            fused.append(Siblings([kept]) if isinstance(kept, Map) else kept)
    return fused


def _needed(steps: list[Step], outside: set[Buffer]) -> list[Step]:
    """Without those whose results nothing reads. A step that writes nothing is a check, and stays."""
    wanted, kept = set(outside), []
    for step in reversed(steps):
        if not (written := step.writes()) or any(view.buffer in wanted for view in written):
            wanted.update(view.buffer for view in step.reads())
            kept.append(step)
    return kept[::-1]


class _Graph:
    def __init__(self, steps: list[Step], outside: set[Buffer], target: Target) -> None:
        self.steps = {step: position for position, step in enumerate(steps)}
        self.outside, self.target = outside, target
        self.readers: defaultdict[Buffer, dict[Step, None]] = defaultdict(dict)
        self.writers: defaultdict[Buffer, dict[Step, None]] = defaultdict(dict)
        for step in steps:
            self._link(step)

    def maps(self) -> list[Map]:
        return [step for step in self.steps if isinstance(step, Map)]

    def inline(self, step: Map) -> None:
        """Compute a step's elements where its readers need them, unless that would repeat work."""
        buffer = step.out.buffer
        readers = [x for x in self.readers[buffer] if isinstance(x, Map) and buffer not in x.fixed()]
        if buffer in self.outside or not step.out.is_whole or len(readers) != len(self.readers[buffer]):
            return
        reads = [view for reader in readers for view in reader.epilogue.views if view.buffer is buffer]
        repeats = sum(view.size for view in reads) > buffer.size and (step.epilogue.args or len(readers) > 1)
        largest = max((len(reader.epilogue.nodes) for reader in readers), default=_MOST_OPERATIONS)
        if repeats or len(step.epilogue.nodes) * len(reads) + largest >= _MOST_OPERATIONS:
            return
        values = {}
        for read in reads:
            if (views := _through(read, step.out, step.epilogue.views)) is None:
                return
            values[read] = step.epilogue.with_views(views)
        for reader in readers:
            self._change(reader, reader.out, _substitute(reader.epilogue, values))
        self._remove(step)

    def absorb(self, step: Map) -> None:
        """Leave a step's work to those that write one of its operands, the latest first."""
        own = [x for x in step.epilogue.views if x.is_whole and self._is_only_read(x, step)]
        for read in sorted(own, key=lambda x: -max(map(self.steps.__getitem__, self.writers[x.buffer]))):
            changes = [self._with_epilogue(writer, step, read) for writer in self.writers[read.buffer]]
            if all(changes):
                for change in filter(None, changes):
                    self._change(*change)
                return self._remove(step)

    def alias(self, step: Map) -> None:
        """Keep a tensor where this step would copy it to, if that leaves neighbours side by side."""
        source = step.epilogue.view
        if step.epilogue.op != "load" or not source or not source.is_whole or source.buffer in self.outside:
            return
        axis, users = source.innermost, [*self.writers[source.buffer], *self.readers[source.buffer]]
        if source.is_constant or (axis is not None and step.out.strides[axis] != 1):
            return
        views = [x for user in users for x in (*user.reads(), *user.writes()) if x.buffer is source.buffer]
        moved = {view: view.through(source, step.out) for view in views}
        if all(moved.values()) and not any(source.buffer in user.fixed() for user in users):
            self._remove(step)
            for user in dict.fromkeys(users).keys() - {step}:
                self._unlink(user)
                user.replace(moved)  # type: ignore[arg-type]
                self._link(user)

    def sort(self) -> None:
        """Let each step wait for what its new epilogue reads, and otherwise keep the order."""
        waits = {x: {w for view in x.reads() for w in self.writers[view.buffer]} - {x} for x in self.steps}
        ready, done = [(self.steps[x], x) for x in self.steps if not waits[x]], []
        while ready:
            done.append(step := heapq.heappop(ready)[1])
            for reader in {x for view in step.writes() for x in self.readers[view.buffer]} - {step}:
                waits[reader].remove(step)
                if not waits[reader]:
                    heapq.heappush(ready, (self.steps[reader], reader))
        assert len(done) == len(self.steps)
        self.steps = {step: position for position, step in enumerate(done)}

    def _is_only_read(self, view: View, step: Map) -> bool:
        buffer = view.buffer
        once = len(self.readers[buffer]) == 1 and sum(x.buffer is buffer for x in step.epilogue.views) == 1
        return once and bool(self.writers[buffer]) and buffer not in self.outside | step.fixed()

    def _with_epilogue(self, writer: Step, step: Map, read: View) -> tuple[Fusing, View, Expr] | None:
        if not isinstance(writer, Fusing):
            return None
        others = [view for view in step.epilogue.views if view != read]
        views = _through(writer.out, read, [step.out, *others])
        if views is None or len(writer.epilogue.nodes) + len(step.epilogue.nodes) > _MOST_OPERATIONS:
            return None
        out = views.pop(step.out)
        if not writer.accepts(out, list(views.values()), self.target):
            return None
        return writer, out, _substitute(step.epilogue.with_views(views), {read: writer.epilogue})

    def _change(self, step: Fusing, out: View, epilogue: Expr) -> None:
        self._unlink(step)
        step.out, step.epilogue = out, epilogue
        self._link(step)

    def _remove(self, step: Step) -> None:
        self._unlink(step)
        del self.steps[step]

    def _link(self, step: Step) -> None:
        for table, views in (self.readers, step.reads()), (self.writers, step.writes()):
            for view in views:
                table[view.buffer][step] = None

    def _unlink(self, step: Step) -> None:
        for table, views in (self.readers, step.reads()), (self.writers, step.writes()):
            for view in views:
                table[view.buffer].pop(step, None)


def _through(view: View, source: View, targets: Iterable[View]) -> dict[View, View] | None:
    """For each view of ``source``'s shape, the part that corresponds to ``view``."""
    found = {target: view.through(source, target) for target in targets}
    return found if all(found.values()) else None  # type: ignore[return-value]


def _substitute(expr: Expr, values: dict[View, Expr]) -> Expr:
    return expr.rewrite(lambda node: values.get(node.view) if node.view else None)
