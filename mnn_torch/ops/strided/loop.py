"""The fixed-count loop of strided commands that static models hold. See ``CPULoop`` in ``CPURaster.cpp``."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import strided
from . import Window

_FUSE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"ADD": torch.add, "SUB": torch.sub, "MUL": torch.mul}


class Operand(NamedTuple):
    """A window of a buffer that moves by ``step`` each iteration, or by what the buffer ``lookup`` says."""

    buffer: int
    window: Window
    step: int
    lookup: int


class Command(NamedTuple):
    target: Operand
    sources: tuple[Operand, ...]
    fuse: str
    """How the result is combined with what the target holds: "ADD", "SUB", "MUL", or "" to replace it."""


class MatMul(nn.Module):
    def forward(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> tuple[Tensor]:
        return (a @ b if bias is None else a @ b + bias,)


class Copy(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (x,)


class StridedLoop(nn.Module):
    """Runs ``commands`` ``count`` times over flat buffers, and returns the buffers listed in ``results``.

    ``functions`` has a module for each command, which maps its sources to a tuple of its result.
    Iterations that do not read each other's results all run at once.
    """

    def __init__(
        self, commands: Sequence[Command], functions: Sequence[nn.Module], count: int, results: Sequence[int]
    ) -> None:
        super().__init__()
        self.commands, self.count, self.results = tuple(commands), count, tuple(results)
        self.functions: Any = nn.ModuleList(functions)
        targets = [command.target.buffer for command in commands]
        read = {n for command in commands for x in command.sources for n in (x.buffer, x.lookup)}
        self.written = tuple(sorted(set(targets)))
        self.sequential = len(self.written) < len(targets) or not read.isdisjoint(targets)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        buffers = [_Buffer(x.reshape(-1)) for x in tensors]
        if self.count and self.sequential:
            self._run_in_turn(buffers)
        elif self.count:
            for command, function in zip(self.commands, self.functions, strict=True):
                (result,) = function(*[self._read_all(buffers, x) for x in command.sources])
                self._write_all(buffers, command, result)
        return tuple([buffers[i].whole().reshape(tensors[i].shape) for i in self.results])

    def extra_repr(self) -> str:
        return f"count={self.count}"

    def _run_in_turn(self, buffers: list["_Buffer"]) -> None:
        # One read for all iterations, or each would make a gradient as large as the whole buffer.
        ahead = [
            [
                self._read_all(buffers, x).unbind() if x.buffer not in self.written else None
                for x in command.sources
            ]
            for command in self.commands
        ]
        for i in range(self.count):
            for command, function, rows in zip(self.commands, self.functions, ahead, strict=True):
                sources = [
                    buffers[x.buffer].read(_moved(buffers, x, i)) if row is None else row[i % len(row)]
                    for x, row in zip(command.sources, rows, strict=True)
                ]
                (result,) = function(*sources)
                target, window = buffers[command.target.buffer], _moved(buffers, command.target, i)
                target.write(
                    window, _FUSE[command.fuse](target.read(window), result) if command.fuse else result
                )

    def _read_all(self, buffers: list["_Buffer"], x: Operand) -> Tensor:
        """The operand with iterations along a new first axis, which has size 1 if they are all alike."""
        flat = buffers[x.buffer].whole()
        if x.lookup < 0:
            return strided.read(flat, _swept(x, self.count if x.step else 1))
        index, inside = self._looked_up(buffers, x)
        return torch.where(inside, flat[index], 0)

    def _write_all(self, buffers: list["_Buffer"], command: Command, result: Tensor) -> None:
        x, target = command.target, buffers[command.target.buffer]
        result = result.expand(self.count, *x.window.sizes)
        if x.lookup < 0 and not command.fuse:
            target.write(_swept(x, self.count), result)
            return
        flat = target.whole()
        if x.lookup < 0:
            index = strided.positions(flat, _swept(x, self.count)).reshape(-1)
        else:
            index, inside = self._looked_up(buffers, x)
            index = torch.where(inside, index, flat.numel()).reshape(-1)  # A spare element takes the rest.
        padded, result = torch.cat([flat, flat.new_zeros(1)]), result.reshape(-1).to(flat.dtype)
        if command.fuse == "MUL":
            padded = padded.scatter_reduce(0, index, result, "prod")
        elif command.fuse:
            padded = padded.scatter_add(0, index, result if command.fuse == "ADD" else -result)
        else:
            padded = strided.place([result], strided.last_writes(index, padded.numel()), padded)
        target.flat = padded[:-1]

    def _looked_up(self, buffers: list["_Buffer"], x: Operand) -> tuple[Tensor, Tensor]:
        """The operand's positions in all iterations, and which of them are inside its buffer."""
        flat, steps = buffers[x.buffer].whole(), buffers[x.lookup].whole()[: self.count].long()
        index = strided.positions(flat, x.window) + (steps * x.step).reshape(-1, *[1] * len(x.window.sizes))
        inside = (index >= 0) & (index < flat.numel())
        return torch.where(inside, index, 0), inside


class _Buffer:
    """A flat tensor whose writes are put off, so that a loop does not copy all of it in each iteration."""

    def __init__(self, flat: Tensor) -> None:
        self.flat = flat
        self.windows: list[Window] = []
        self.pieces: list[Tensor] = []

    def write(self, window: Window, piece: Tensor) -> None:
        low, high = strided.bounds(window)
        if low < 0 or high > self.flat.numel():
            raise ValueError(f"a command writes elements {low} to {high - 1} of {self.flat.numel()}")
        piece = piece.to(self.flat.dtype).expand(window.sizes)
        if high - low == self.flat.numel() and strided.is_dense(window):
            self.flat, self.windows, self.pieces = strided.join([piece], [window]), [], []
        else:
            self.windows.append(window)
            self.pieces.append(piece)

    def read(self, window: Window) -> Tensor:
        if self.windows:
            last = self.windows[-1]
            if window == last:
                return self.pieces[-1]
            (low, high), (start, end) = strided.bounds(window), strided.bounds(last)
            if start <= low and high <= end and strided.is_dense(last):
                shifted = Window(window.offset - start, window.sizes, window.strides)
                return strided.read(strided.join(self.pieces[-1:], [last]), shifted)
        return strided.read(self.whole(), window)

    def whole(self) -> Tensor:
        if self.windows:
            table = strided.window_table(self.flat, self.windows, self.flat.numel())
            self.flat, self.windows, self.pieces = strided.place(self.pieces, table, self.flat), [], []
        return self.flat


def elements(command: Command) -> int:
    """How many elements the largest operand has in one iteration."""
    return max(math.prod(x.window.sizes) for x in (command.target, *command.sources))


def _swept(x: Operand, count: int) -> Window:
    return Window(x.window.offset, (count, *x.window.sizes), (x.step, *x.window.strides))


def _moved(buffers: list[_Buffer], x: Operand, iteration: int) -> Window:
    steps: Any = iteration if x.lookup < 0 else buffers[x.lookup].whole()[iteration].item()
    return Window(x.window.offset + steps * x.step, x.window.sizes, x.window.strides)
