"""The text of a whole schedule: each distinct kernel once, and a function for each stretch."""

import contextlib
import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from .code import teams
from .code.flow import Code
from .code.indices import Index
from .code.memory import Buffer, Kernel
from .code.target import Target
from .kernels.foreign import Foreign
from .kernels.repeat import Repeat
from .kernels.step import Step
from .plan.schedule import Schedule, aligned

_WORTH_A_TEAM = 40_000  # Cycles. Waking the other threads takes some thousands.

Addresses = Callable[[Buffer], str]


class Linker:
    """``stages`` has, in order, the ops that torch runs and the names of the functions between them.

    Each function takes the number of threads, the arena and the buffers in ``outside``. The arena has the
    schedule's bytes and then ``scratch`` for each thread. ``keep`` gives a constant its lasting place.
    """

    def __init__(
        self,
        schedule: Schedule,
        outside: Sequence[Buffer],
        target: Target,
        threads: int,
        keep: Callable[[Tensor], Tensor],
    ) -> None:
        self.target, self.threads, self.scratch = target, threads, 0
        self.stages: list[Foreign | str] = []
        self.constants: dict[Buffer, Tensor] = {}
        self._schedule, self._outside, self._keep = schedule, outside, keep
        self._kernels: dict[str, str] = {}
        self._functions: list[str] = []
        self._declarations: set[str] = set()
        for foreign, phases in itertools.groupby(
            schedule.phases, lambda phase: isinstance(phase[0], Foreign)
        ):
            if foreign:
                self.stages += [phase[0] for phase in phases]  # type: ignore[misc]
            else:
                self.stages.append(self._stretch(list(phases)))

    def texts(self) -> list[str]:
        kernels = [f"define internal i1 @{name}{text}" for text, name in self._kernels.items()]
        scratch = f"@scratch = private constant i64 {self.scratch}"
        return [*sorted(self._declarations), scratch, teams.barrier(self.target), *kernels, *self._functions]

    def _stretch(self, phases: list[list[Step]]) -> str:
        name, code = f"stretch{len(self.stages)}", Code(self.target, self.threads)
        shared = [step for phase in phases for step in phase if step not in self._schedule.alone]
        team = sum(step.cycles(self.target) for step in shared) > _WORTH_A_TEAM

        def word(i: int) -> str:
            return code.fresh(f"load ptr, ptr {_past(code, '%frame', 8 * (teams.ADDRESSES + i))}")

        arena, *given = map(word, range(1 + len(self._outside)))
        own = code.pure(f"mul i64 %thread, {code.fresh('load i64, ptr @scratch')}")
        self._private = _past(code, _past(code, arena, self._schedule.size), own)
        self._doubt = code.slot("i1", "false")
        addresses = self._addresses(code, self._schedule, arena, dict(zip(self._outside, given, strict=True)))
        self._run(code, phases, self._schedule, addresses, "%thread", "%threads" if team else "1")
        with code.when(code.fresh(f"load i1, ptr {self._doubt}")):
            code.line(f"store atomic i32 1, ptr {_past(code, '%frame', 8 * teams.DOUBT)} monotonic, align 4")
        self._declarations |= code.declarations
        head = f"define internal void @{name}.work(ptr %frame, i64 %thread, i64 %threads) noinline nounwind"
        self._functions += [
            f"{head} {{\n{code.body()}\nret void\n}}",
            teams.entry(name, 1 + len(given), team),
        ]
        return name

    def _addresses(self, code: Code, schedule: Schedule, arena: str, given: dict[Buffer, str]) -> Addresses:
        def address(buffer: Buffer) -> str:
            if buffer.private:
                self.scratch = max(self.scratch, aligned(buffer.nbytes))
                return self._private
            if buffer.data is None:
                return given.get(buffer) or _past(code, arena, schedule.offsets[buffer])
            if buffer not in self.constants:
                assert (
                    buffer.data.numel() == buffer.size and buffer.data.is_contiguous() and buffer.data.is_cpu
                )
                self.constants[buffer] = buffer.data = self._keep(buffer.data)
            return f"inttoptr (i64 {self.constants[buffer].data_ptr()} to ptr)"

        return address

    def _run(
        self,
        code: Code,
        phases: list[list[Step]],
        schedule: Schedule,
        at: Addresses,
        thread: str,
        threads: str,
    ) -> None:
        for i, phase in enumerate(phases):
            if i and len(schedule.alone) < len(schedule.steps):
                _wait(code, threads)
            for step in phase:
                # As one of one, the first thread does all of a step, and the others find their share empty.
                among = "1" if step in schedule.alone else threads
                if isinstance(step, Repeat):
                    self._repeat(code, step, at, thread, among)
                else:
                    self._call(code, step, at, thread, among)

    def _call(self, code: Code, step: Step, at: Addresses, thread: str, threads: str) -> None:
        step.emit(k := Kernel(self.target, 1 if threads == "1" else self.threads))
        name = self._kernels.setdefault(k.finish(), f"kernel{len(self._kernels)}")
        self._declarations |= k.declarations
        starts = [
            _past(code, at(buffer), start * buffer.dtype.itemsize)
            for buffer, (_, start) in k.pointers.items()
        ]
        doubt = code.fresh(
            f"call i1 @{name}(i64 {thread}, i64 {threads}{''.join(f', ptr {x}' for x in starts)})"
        )
        either = code.fresh(f"or i1 {doubt}, {code.fresh(f'load i1, ptr {self._doubt}')}")
        code.line(f"store i1 {either}, ptr {self._doubt}")

    def _repeat(self, code: Code, step: Repeat, at: Addresses, thread: str, threads: str) -> None:
        with contextlib.ExitStack() as stack:
            if threads == "1":
                stack.enter_context(code.when(code.pure(f"icmp eq i64 {thread}, 0")))
            if step.independent and threads != "1":
                point, threads = stack.enter_context(code.grid(step.counts)), "1"
            else:
                point = [stack.enter_context(code.loop(count)) for count in step.counts]
            given = {}
            for view, item in zip((*step.operands, *step.out), step.items, strict=True):
                view.buffer.check(first := view.index(point), item.size)
                given[item] = _past(code, at(view.buffer), code.value(Index.of(first) * view.dtype.itemsize))
            inner = self._addresses(code, step.body, at(step.arena), given)
            self._run(code, step.body.phases, step.body, inner, "0" if threads == "1" else thread, threads)
            _wait(code, threads)


def _past(code: Code, pointer: str, offset: int | str) -> str:
    return code.pure(f"getelementptr i8, ptr {pointer}, i64 {offset}") if offset else pointer


def _wait(code: Code, threads: str) -> None:
    if threads != "1":
        code.line(f"call void @barrier(ptr %frame, i64 {threads})")
