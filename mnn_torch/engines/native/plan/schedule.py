"""Where threads wait for each other, and where each buffer lies in the arena."""

import bisect
from collections import defaultdict

from ..code.memory import Buffer, Unsupported
from ..code.target import Target
from ..kernels.foreign import Foreign
from ..kernels.step import Step

ALIGNMENT = 64
_WORTH_SHARING = 2000  # Cycles. A barrier, and fetching a neighbour's results, cost some hundreds each.


class Schedule:
    """Steps in phases, with a barrier after each. No step reads what another thread writes in its phase."""

    def __init__(self, steps: list[Step], outside: set[Buffer], target: Target, threads: int) -> None:
        self.steps = steps
        large = [step for step in steps if threads > 1 and step.cycles(target) >= _WORTH_SHARING]
        shared = {view.buffer for step in large for view in step.writes()}
        self.alone = {step for step in steps if shared.isdisjoint(view.buffer for view in step.writes())}
        """The steps that the first thread runs by itself. None writes a buffer that the others write."""
        self.phases = self._phases()
        self.offsets, self.size = _place(self.phases, outside)
        """In bytes."""

    def _phases(self) -> list[list[Step]]:
        phases: list[list[Step]] = []
        written: dict[Buffer, bool] = {}  # Whether the first thread alone has written it in this phase.
        for step in self.steps:
            alone = step in self.alone
            waits = any(not (alone and written[x.buffer]) for x in step.reads() if x.buffer in written)
            # Memory is reused only between phases, so a lone thread starts one wherever it can for free.
            free = len(self.alone) == len(self.steps)
            if not phases or waits or free or isinstance(step, Foreign) or isinstance(phases[-1][0], Foreign):
                phases.append([])
                written = {}
            phases[-1].append(step)
            for view in step.writes():
                written[view.buffer] = alone and written.get(view.buffer, True)
        return phases


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _place(phases: list[list[Step]], outside: set[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each buffer takes the lowest room that is free while it lives, which is likely to be in a cache."""
    last = {buffer: i for i, phase in enumerate(phases) for step in phase for buffer in step.buffers()}
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int]] = []
    ends = defaultdict(list)
    for i, phase in enumerate(phases):
        for step in phase:
            read = {view.buffer for view in step.reads()}
            for buffer in step.buffers():
                if buffer in offsets or buffer in outside or buffer.data is not None or buffer.private:
                    continue
                if buffer in read:
                    raise Unsupported("a step reads what no step has written")
                start, size = 0, aligned(buffer.nbytes)
                for begin, end in taken:
                    if start + size <= begin:
                        break
                    start = end
                offsets[buffer] = start
                bisect.insort(taken, (start, start + size))
                ends[last[buffer]].append((start, start + size))
        for room in ends.pop(i, ()):
            taken.remove(room)
    return offsets, max((start + aligned(buffer.nbytes) for buffer, start in offsets.items()), default=0)
